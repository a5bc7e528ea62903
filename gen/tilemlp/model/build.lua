-- The first stage: what a spec computes, whatever the target and the arithmetic.
local Program = require("tilemlp.model.program")
local add_adapters = require("tilemlp.model.adapters")
local epilogue = require("tilemlp.expression.epilogue")
local needs = require("tilemlp.model.needs")
local route_to_experts = require("tilemlp.model.experts")
local state_dense = require("tilemlp.model.dense")

--- The caller's tensors, from the buffers that are parts of them.
---@param program tilemlp.Program
---@param units integer
local function list_params(program, units)
  local seen = {}
  for _, buffer in ipairs(program.buffers) do
    local function length(name, copies)
      local axis = program.axes[name]
      local times = copies * (axis.times or 1) * (buffer.packing and 2 or 1)
      local fixed = axis.length and copies * axis.length
      local formula = (times > 1 and ("%d * "):format(times) or "") .. "units"
      return fixed or units * times, fixed and ("%d"):format(fixed) or formula
    end
    if buffer.tensor == "weights" and not seen[buffer.param] then
      seen[buffer.param] = true
      local param = { name = buffer.param, lengths = {}, format = buffer.format }
      param.rows, param.lengths[1] = length(buffer.rows, buffer.stacked or 1)
      param.cols, param.lengths[2] = length(buffer.cols, 1)
      table.insert(program.params, param)
    end
  end
end

--- Weights in a format of their own have no gradients. Biases keep theirs.
---@param program tilemlp.Program
---@param format string
local function freeze_weights(program, format)
  for _, name in ipairs({ "gate_weight", "up_weight", "gate_up_weight", "down_weight" }) do
    if program:find(name) then
      program:buffer(name).format = format
      program:remove("backward", name .. "_grad")
    end
  end
end

---@param spec tilemlp.Spec
---@return tilemlp.Program
return function(spec)
  local program = Program.new(spec)
  program.epilogue = epilogue(spec.formula, spec.output_scale, spec.ties.gate ~= nil)
  state_dense(program, spec)
  if spec.weights ~= "dtype" then
    freeze_weights(program, spec.weights)
  end
  if spec.adapter then
    add_adapters(program, spec)
  end
  if spec.experts then
    route_to_experts(program, spec)
  end

  list_params(program, spec.intermediate)
  for _, pass in ipairs(Program.PASSES) do
    needs.derive(program, pass)
  end
  program.keep_needs = {}
  for _, operation in ipairs(program.backward) do
    if operation.recomputes then
      program.keep_needs = needs.union(program.keep_needs, operation.needs)
    end
  end
  return program
end

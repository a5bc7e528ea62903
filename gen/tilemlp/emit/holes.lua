-- What the templates' holes are filled with: a spec and its program, printed as C.
local adapter = require("tilemlp.spec.adapter")
local add_program = require("tilemlp.emit.program")
local c = require("tilemlp.emit.c")
local explain = require("tilemlp.emit.explain")
local find_peaks = require("tilemlp.expression.peaks")
local kernel = require("tilemlp.kernel")
local print_code = require("tilemlp.expression.print")
local text = require("tilemlp.text")
local write_spec = require("tilemlp.spec.write")

---@param spec tilemlp.Spec
---@param program tilemlp.Program
---@return string[]
local function macro_lines(spec, program)
  local chosen = kernel.choose(spec)
  local macros = {
    { "NAME", '"' .. spec.name .. '"' },
    { "SYMBOL(suffix)", spec.name .. "_##suffix" },
    { "HIDDEN", spec.hidden },
    { "INTERMEDIATE", spec.intermediate },
    { "DTYPE", "TILEMLP_" .. spec.dtype:upper() },
    { "ACTIVATION_NAME", '"' .. spec.activation .. '"' },
    { "OUTPUT_SCALE", text.c_double(spec.output_scale) },
    { "PROJECTIONS", program.projections },
    { "BF16", spec.dtype == "bf16" },
    { "FP16", spec.dtype == "fp16" },
    { "FP32", spec.dtype == "fp32" },
    { "FP8", spec.compute == "fp8" },
    { "GATED", spec.gated },
    { "BIAS", spec.bias },
    { "STACKED", spec.layout == "stacked" },
    { "INTERLEAVED", spec.layout == "interleaved" },
    { "IN_OUT", spec.weight_order == "in_out" },
    { "TIE_GATE", spec.ties.gate ~= nil },
    { "TIE_DOWN", spec.ties.down ~= nil },
    { "PAIRED", program.paired },
    { "EXPERTS", spec.experts and spec.experts.count or 0 },
    { "TOP_K", spec.experts and spec.experts.top_k or 1 },
    { "KERNEL_BAND", chosen.band },
    { "KERNEL_WIDTH", chosen.width },
  }
  local ranks, largest = adapter.ranks(spec), 0
  for _, weight in ipairs(adapter.WEIGHTS) do
    largest = math.max(largest, ranks[weight] or 0)
    macros[#macros + 1] = { weight:upper() .. "_RANK", ranks[weight] or 0 }
  end
  macros[#macros + 1] = { "MAX_RANK", largest }
  macros[#macros + 1] = { "ADAPTER", largest > 0 }
  macros[#macros + 1] =
    { "FP32_FACTORS", largest > 0 and (spec.adapter.dtype or spec.dtype) == "fp32" }
  macros[#macros + 1] = { "NF4", spec.weights == "nf4" }
  local lines = {}
  for i, macro in ipairs(macros) do
    local value = macro[2]
    value = type(value) == "boolean" and (value and "1" or "0") or value
    value = type(value) == "number" and text.number(value) or value
    lines[i] = "#define LAYER_" .. macro[1] .. " " .. value:gsub("^%-.*", "(%0)")
  end
  return lines
end

--- The statements of a C function that computes `code`.
---@param code tilemlp.Code
---@param inputs string[] its arguments
---@param outputs string[] what comes before each result
---@return string[]
local function body_lines(code, inputs, outputs)
  local lines = {}
  for _, input in ipairs(inputs) do
    if not code.inputs[input] then
      lines[#lines + 1] = "(void)" .. input .. ";"
    end
  end
  c.append(lines, code.statements)
  for i, output in ipairs(outputs) do
    lines[#lines + 1] = output .. " " .. code.results[i] .. ";"
  end
  return lines
end

--- The prototype of <name>_create, ending in `tail`.
---@param name string
---@param tail string
---@return string[]
local function create_prototype(name, tail)
  local head = "tilemlp_status " .. name .. "_create("
  local arguments = { "const tilemlp_config *config,", "tilemlp_context **context)" .. tail }
  return text.fill(arguments, head, (" "):rep(#head), c.COLUMNS)
end

--- The lines of the public header and of the README that speak of each parameter.
---@param program tilemlp.Program
---@param holes table
local function add_parameter_lines(program, holes)
  holes.param_comments, holes.param_rows, holes.param_wanted, holes.param_args = {}, {}, {}, {}
  holes.param_shapes = {}
  local is_weight = { gate = true, up = true, gate_up = true, down = true }
  local function describe(name, shape)
    table.insert(holes.param_comments, ("*   %-22s%s"):format("TILEMLP_" .. name:upper(), shape))
    table.insert(holes.param_rows, ("| `TILEMLP_%s` | %s |"):format(name:upper(), shape))
  end
  for _, param in ipairs(program.params) do
    local index = "[TILEMLP_" .. param.name:upper() .. "] = "
    local format = param.format and " in " .. param.format or ""
    describe(param.name, ("[%d, %d]%s"):format(param.rows, param.cols, format))
    local shape = ("(tilemlp_shape){%d, %d};"):format(param.rows, param.cols)
    table.insert(holes.param_shapes, "config.shapes" .. index .. shape)
    table.insert(holes.param_args, "args.weights" .. index .. param.name .. ";")
    if param.format ~= "nf4" and not (holes.adapter and is_weight[param.name]) then
      local dtype = "TILEMLP_" .. (param.format or program.dtype):upper()
      table.insert(holes.param_wanted, "options.grads" .. index .. dtype .. ";")
      table.insert(holes.param_args, "args.grads" .. index .. param.name .. "_grad;")
    end
  end
  for _, tie in ipairs(program.ties) do
    local owner = "TILEMLP_" .. tie.owner:upper()
    describe(tie.name, "tied to " .. owner .. ", which has the one gradient")
  end
end

--- What FP8's recipe needs to know of the activation.
---@param spec tilemlp.Spec
---@param program tilemlp.Program
---@param holes table
local function add_samples(spec, program, holes)
  local samples = holes.fp8 and find_peaks(program.epilogue.roots) or {}
  holes.samples, holes.sample_count = {}, text.number(#samples)
  for i, sample in ipairs(samples) do
    holes.samples[i] = text.c_float(tonumber(("%.7g"):format(sample)) --[[@as number]]) .. ","
  end
  holes.may_overflow = spec.activation == "custom" and "1" or "0"
end

--- Which weights have adapters, and which are NF4.
---@param spec tilemlp.Spec
---@param program tilemlp.Program
---@param holes table
local function add_adapters(spec, program, holes)
  local adapted, quantised = {}, {}
  holes.adapter_args, holes.nf4_args = {}, {}
  for _, param in ipairs(program.params) do
    local constant = "TILEMLP_" .. param.name:upper()
    local weight = constant:match("^(.*)_A$")
    if weight then
      table.insert(adapted, weight)
      table.insert(holes.adapter_args, ("adapter.scales[%s] = scale;"):format(weight))
      table.insert(holes.adapter_args, ("adapter.dropouts[%s] = dropout;"):format(weight))
    elseif param.format == "nf4" then
      local line = "nf4.scales[%s] = (tilemlp_nf4_scales){.block = 64, .absmax = %s_absmax};"
      table.insert(quantised, constant)
      table.insert(holes.nf4_args, line:format(constant, param.name))
    end
  end
  holes.adapter, holes.nf4 = spec.adapter ~= nil, spec.weights == "nf4"
  holes.has_calls = holes.adapter or holes.nf4
  holes.adapted_weights = table.concat(adapted, ", ")
  holes.nf4_weights = table.concat(quantised, ", ")
end

---@param holes table
local function add_routing(holes)
  table.insert(holes.param_wanted, "options.routing_grad = TILEMLP_FP32;")
  for _, name in ipairs({ "routing_indices", "routing_weights", "routing_grad" }) do
    table.insert(holes.param_args, ("args.%s = %s; /* [tokens, top_k] */"):format(name, name))
  end
end

local PACKINGS = {
  stacked = "The first half of TILEMLP_GATE_UP's outputs is the gate, and the second half is up.",
  interleaved = "The outputs of TILEMLP_GATE_UP alternate: gate, up, gate, up.",
}

---@param spec tilemlp.Spec
---@param stages tilemlp.Stages
---@return tilemlp.Holes
return function(spec, stages)
  local program = stages.model
  local forward, backward = program.epilogue.forward, program.epilogue.backward
  local outputs = { "*value =", "*gate_grad =", "*up_grad =" }
  local activation = spec.activation == "custom" and "a custom activation" or spec.activation
  local holes = {
    name = spec.name,
    NAME = spec.name:upper(),
    kind = (spec.gated and "a gated" or "an ungated") .. " MLP with " .. activation,
    hidden = text.number(spec.hidden),
    intermediate = text.number(spec.intermediate),
    dtype = spec.dtype,
    dtype_constant = "TILEMLP_" .. spec.dtype:upper(),
    weight_order = spec.weight_order == "out_in" and "[out, in]" or "[in, out]",
    packed = PACKINGS[spec.layout] ~= nil,
    packing = PACKINGS[spec.layout] or "",
    fp8 = spec.compute == "fp8",
    without_hopper = spec.compute == "fp8" and "refuses to run" or "runs on cuBLAS",
    scaled = spec.output_scale ~= 1,
    spec = write_spec(spec):sub(1, -2),
    bias = spec.bias,
    experts = spec.experts ~= nil,
    expert_count = text.number(spec.experts and spec.experts.count or 0),
    top_k = text.number(spec.experts and spec.experts.top_k or 1),
    has_fused_path = stages.fuse.work.fused ~= nil,
    has_library_path = stages.fuse.work.library ~= nil,
    macros = macro_lines(spec, program),
    create_declaration = create_prototype(spec.name, ";"),
    create_definition = create_prototype(spec.name, " {"),
    forward = body_lines(forward, { "gate", "up" }, { "return" }),
    forward_cost = explain.cost(forward),
    backward = body_lines(backward, { "gate", "up", "grad" }, outputs),
    backward_cost = explain.cost(backward),
    formula = body_lines(print_code({ spec.formula }, "double"), { "gate", "up" }, { "return" }),
  }
  add_adapters(spec, program, holes)
  add_parameter_lines(program, holes)
  if spec.experts then
    add_routing(holes)
  end
  add_samples(spec, program, holes)
  add_program(spec, stages, holes)
  return holes
end

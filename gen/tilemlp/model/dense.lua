-- The dense layer: y = activation(x gate_weight^T, x up_weight^T) down_weight^T, and its gradients.
-- Layouts, biases and ties are decided here and nowhere else.
local needs = require("tilemlp.model.needs")

---@class tilemlp.Projection
---@field name string
---@field param string
---@field axis "units"|"pairs"
---@field packing? string

---@param spec tilemlp.Spec
---@return tilemlp.Projection[]
local function projections_of(spec)
  local function both(param, gate_packing, up_packing)
    return {
      { name = "gate", param = param or "gate", axis = "units", packing = gate_packing },
      { name = "up", param = param or "up", axis = "units", packing = up_packing },
    }
  end
  if not spec.gated or spec.ties.gate then
    return { { name = "up", param = "up", axis = "units" } }
  elseif spec.layout == "separate" then
    return both()
  elseif spec.layout == "stacked" then
    return both("gate_up", "first_half", "second_half")
  elseif spec.weight_order == "out_in" and not spec.bias then
    return both("gate_up", "even_rows", "odd_rows")
  end
  -- Every other element of a row is not a matrix that a product can read, so pairs stay together.
  return { { name = "gate_up", param = "gate_up", axis = "pairs" } }
end

---@param program tilemlp.Program
---@param spec tilemlp.Spec
local function declare_ties(program, spec)
  if spec.ties.gate then
    table.insert(program.ties, { name = "gate", owner = "up" })
  end
  if spec.ties.down then
    table.insert(program.ties, { name = "down", owner = "up", transposed = true })
  end
  if spec.ties.gate and spec.bias then
    table.insert(program.ties, { name = "gate_bias", owner = "up_bias" })
  end
end

---@param program tilemlp.Program
---@param spec tilemlp.Spec
---@param projections tilemlp.Projection[]
local function declare_buffers(program, spec, projections)
  local function activation(name, cols)
    return program:declare({ name = name, rows = "tokens", cols = cols, lifetime = "block" })
  end
  local function weight(name, param, out, into, packing)
    if spec.weight_order == "in_out" then
      out, into = into, out
    end
    program:declare_param(name .. "_weight", param, out, into, packing)
  end

  for _, name in ipairs({ "x", "y", "dy", "dx" }) do
    local result = (name == "y" or name == "dx") and name or nil
    program:declare({
      name = name,
      rows = "tokens",
      cols = "hidden",
      tensor = name,
      result = result,
    })
  end
  for _, projection in ipairs(projections) do
    activation(projection.name, projection.axis).kept = true
    activation(projection.name .. "_grad", projection.axis)
    weight(projection.name, projection.param, projection.axis, "hidden", projection.packing)
  end
  activation("value", "units")
  activation("value_grad", "units")
  if not spec.ties.down then
    weight("down", "down", "hidden", "units")
  end
  if spec.bias then
    for _, p in ipairs(projections) do
      program:declare_param(p.name .. "_bias", p.param .. "_bias", "one", p.axis, p.packing)
    end
    program:declare_param("down_bias", "down_bias", "one", "hidden")
  end
end

---@param projections tilemlp.Projection[]
---@param suffix string
---@return string[]
local function names_of(projections, suffix)
  local names = {}
  for i, projection in ipairs(projections) do
    names[i] = projection.name .. suffix
  end
  return names
end

---@param product tilemlp.Operation
---@param bias string
---@param scale number
local function add_bias(product, bias, scale)
  product.bias, product.scale = bias, scale
  table.insert(product.inputs, bias)
end

--- From x to the activation's value, which both passes compute.
---@param program tilemlp.Program
---@param pass string
---@param spec tilemlp.Spec
---@param projections tilemlp.Projection[]
local function state_activation(program, pass, spec, projections)
  for _, name in ipairs(names_of(projections, "")) do
    local product = program:add_term(pass, name, "x", name .. "_weight")
    product.recomputes = pass == "backward" or nil
    product.role = pass == "forward" and "project" or nil
    if spec.bias then
      add_bias(product, name .. "_bias", 1)
    end
  end
  program:append(pass, {
    kind = "map",
    name = "activation",
    kernel = "activate",
    struct = "tilemlp_pointwise",
    inputs = names_of(projections, ""),
    outputs = { "value" },
    fields = { { "pre", names_of(projections, "") }, { "value", "value" } },
  })
end

---@param program tilemlp.Program
---@param projections tilemlp.Projection[]
local function state_derivative(program, projections)
  local inputs = names_of(projections, "")
  inputs[#inputs + 1] = "value_grad"
  program:append("backward", {
    kind = "map",
    name = "activation_grad",
    kernel = "activate_grad",
    struct = "tilemlp_pointwise",
    inputs = inputs,
    outputs = names_of(projections, "_grad"),
    fields = {
      { "pre", names_of(projections, "") },
      { "value_grad", "value_grad" },
      { "pre_grad", names_of(projections, "_grad") },
    },
  })
end

---@param program tilemlp.Program
---@param bias string
---@param out_grad string
---@param scale number
local function state_bias_gradient(program, bias, out_grad, scale)
  program:append("backward", {
    kind = "sum",
    name = bias .. "_sum",
    role = "bias_gradient",
    kernel = "sum_columns",
    struct = "tilemlp_column_sum",
    inputs = { out_grad },
    outputs = { bias .. "_grad" },
    terms = { { out_grad } },
    scale = scale,
    fields = { { "in", out_grad } },
  })
end

--- Tells each bias's sum whether the weights' gradients follow, so that it may run beside them.
---@param program tilemlp.Program
local function mark_followed_sums(program)
  local weights = {}
  for _, operation in ipairs(program.backward) do
    local name = operation.outputs[1]
    local result = operation.role == "gradient" and name ~= "dx" and program:buffer(name).result
    weights = needs.union(weights, result and needs.of(result) or nil)
  end
  local followed = { "followed", { when = weights, value = "true", otherwise = "false" } }
  for _, operation in ipairs(program.backward) do
    if operation.role == "bias_gradient" then
      table.insert(operation.fields, followed)
    end
  end
end

---@param program tilemlp.Program
---@param spec tilemlp.Spec
return function(program, spec)
  local projections = projections_of(spec)
  local names = names_of(projections, "")
  program.projections, program.paired = #projections, projections[1].axis == "pairs"
  declare_ties(program, spec)
  declare_buffers(program, spec, projections)

  -- Axes say what is transposed, so a tied down weight is the up weight as it stands.
  local down = spec.ties.down and "up_weight" or "down_weight"

  state_activation(program, "forward", spec, projections)
  local output = program:add_term("forward", "y", "value", down)
  output.role = "output"

  program:add_term("backward", "value_grad", "dy", down).role = "backproject"
  state_activation(program, "backward", spec, projections)
  state_derivative(program, projections)
  if spec.bias then
    for _, name in ipairs(names) do
      state_bias_gradient(program, name .. "_bias", name .. "_grad", 1)
    end
    -- The activation carries the output scale into every product, but not into this bias.
    add_bias(output, "down_bias", spec.output_scale)
    state_bias_gradient(program, "down_bias", "dy", spec.output_scale)
  end
  for _, name in ipairs(names) do
    program:add_term("backward", "dx", name .. "_grad", name .. "_weight").role = "gradient"
  end
  for _, name in ipairs(names) do
    program:add_term("backward", name .. "_weight_grad", name .. "_grad", "x").role = "gradient"
  end
  program:add_term("backward", down .. "_grad", "dy", "value").role = "gradient"
  if not (spec.adapter or spec.experts) then
    mark_followed_sums(program)
  end
end

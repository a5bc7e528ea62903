-- The program: a layer's forward and backward as plain data, in the terms of tilemlp_layer.h.
-- Layouts, bias and ties are decided here and nowhere else; later stages only print the result.
local epilogue = require("tilemlp.expression.epilogue")

---@class tilemlp.View a row-major matrix, by the axes that it is stored along
---@field name string
---@field source string
---@field rows string
---@field cols string
---@field param? string of a weight or its gradient
---@field projection? integer of a pre-activation or its gradient, from 0
---@field packing? string

---@class tilemlp.Step out = the sum of the terms' products + bias_scale * bias
---@field stage string
---@field out string
---@field terms string[][]
---@field bias? string
---@field bias_scale? number
---@field epilogue? "activation"|"activation_grad" what a fused kernel goes on to compute

---@class tilemlp.Param
---@field name string
---@field rows integer
---@field cols integer

---@class tilemlp.Program
---@field params tilemlp.Param[] the tensors that the caller holds
---@field ties { name: string, owner: string }[]
---@field projections integer
---@field paired boolean the one projection yields gate and up side by side
---@field views tilemlp.View[]
---@field steps tilemlp.Step[]
---@field epilogue tilemlp.Epilogue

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

---@param spec tilemlp.Spec
---@return { name: string, owner: string }[]
local function ties_of(spec)
  local ties = {}
  if spec.ties.gate then
    ties[#ties + 1] = { name = "gate", owner = "up" }
  end
  if spec.ties.down then
    ties[#ties + 1] = { name = "down", owner = "up" }
  end
  if spec.ties.gate and spec.bias then
    ties[#ties + 1] = { name = "gate_bias", owner = "up_bias" }
  end
  return ties
end

---@param spec tilemlp.Spec
---@param views tilemlp.View[]
---@return tilemlp.Param[]
local function params_of(spec, views)
  local params, seen = {}, {}
  for _, view in ipairs(views) do
    if view.source == "weight" and not seen[view.param] then
      local width = view.param:find("^gate_up") and 2 * spec.intermediate or spec.intermediate
      local sizes = { one = 1, hidden = spec.hidden, units = width, pairs = width }
      seen[view.param] = true
      params[#params + 1] = { name = view.param, rows = sizes[view.rows], cols = sizes[view.cols] }
    end
  end
  return params
end

---@param spec tilemlp.Spec
---@param projections tilemlp.Projection[]
---@return tilemlp.View[]
local function views_of(spec, projections)
  local views = {}
  local function add(name, source, rows, cols)
    views[#views + 1] = { name = name, source = source, rows = rows, cols = cols }
    return views[#views]
  end
  local function add_param(name, param, rows, cols, packing)
    for _, source in ipairs({ "weight", "grad" }) do
      local view = add(source == "grad" and name .. "_grad" or name, source, rows, cols)
      view.param, view.packing = param, packing
    end
  end
  local function add_weight(name, param, out, into, packing)
    if spec.weight_order == "in_out" then
      out, into = into, out
    end
    add_param(name .. "_weight", param, out, into, packing)
  end

  for _, name in ipairs({ "x", "y", "dy", "dx" }) do
    add(name, name, "tokens", "hidden")
  end
  for i, projection in ipairs(projections) do
    add(projection.name, "pre", "tokens", projection.axis).projection = i - 1
    add(projection.name .. "_grad", "pre_grad", "tokens", projection.axis).projection = i - 1
  end
  add("value", "value", "tokens", "units")
  add("value_grad", "value_grad", "tokens", "units")
  for _, projection in ipairs(projections) do
    add_weight(projection.name, projection.param, projection.axis, "hidden", projection.packing)
  end
  if not spec.ties.down then
    add_weight("down", "down", "hidden", "units")
  end
  if spec.bias then
    for _, p in ipairs(projections) do
      add_param(p.name .. "_bias", p.param .. "_bias", "one", p.axis, p.packing)
    end
    add_param("down_bias", "down_bias", "one", "hidden")
  end
  return views
end

---@param spec tilemlp.Spec
---@param projections tilemlp.Projection[]
---@param views tilemlp.View[]
---@return tilemlp.Step[]
local function steps_of(spec, projections, views)
  local steps, step_for, view_named = {}, {}, {}
  for _, view in ipairs(views) do
    view_named[view.name] = view
  end

  -- Terms with the same result share a step, which is all that a tie needs.
  local function add_term(stage, out, a, b)
    if not step_for[out] then
      steps[#steps + 1] = { stage = stage, out = out, terms = {} }
      step_for[out] = steps[#steps]
    end
    local rows, first = view_named[out].rows, view_named[a]
    local in_order = not b or first.rows == rows or first.cols == rows
    table.insert(step_for[out].terms, in_order and { a, b } or { b, a })
    return step_for[out]
  end

  -- Axes say what is transposed, so a tied down weight is the up weight as it stands.
  local down = spec.ties.down and "up_weight" or "down_weight"
  for _, projection in ipairs(projections) do
    add_term("project", projection.name, "x", projection.name .. "_weight").epilogue = "activation"
  end
  add_term("output", "y", "value", down)
  add_term("backproject", "value_grad", "dy", down).epilogue = "activation_grad"
  for _, projection in ipairs(projections) do
    add_term("gradient", "dx", projection.name .. "_grad", projection.name .. "_weight")
  end
  for _, projection in ipairs(projections) do
    add_term("gradient", projection.name .. "_weight_grad", projection.name .. "_grad", "x")
  end
  add_term("gradient", down .. "_grad", "dy", "value")

  local function add_bias(out, out_grad, bias, scale)
    step_for[out].bias, step_for[out].bias_scale = bias, scale
    add_term("bias_gradient", bias .. "_grad", out_grad).bias_scale = scale
  end
  if spec.bias then
    for _, projection in ipairs(projections) do
      add_bias(projection.name, projection.name .. "_grad", projection.name .. "_bias", 1)
    end
    -- The activation carries the output scale into every product, but not into this bias.
    add_bias("y", "dy", "down_bias", spec.output_scale)
  end
  return steps
end

---@param spec tilemlp.Spec
---@return tilemlp.Program
return function(spec)
  local projections = projections_of(spec)
  local views = views_of(spec, projections)
  return {
    params = params_of(spec, views),
    ties = ties_of(spec),
    projections = #projections,
    paired = projections[1].axis == "pairs",
    views = views,
    steps = steps_of(spec, projections, views),
    epilogue = epilogue(spec.formula, spec.output_scale, spec.ties.gate ~= nil),
  }
end

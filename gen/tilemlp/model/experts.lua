-- Routed experts, as an edit of the dense layer: y[t] is the sum over k of
-- weight[t, k] * MLP(x[t]; expert index[t, k]).
--
-- A routed row is one token's visit to one expert. Each pass sorts those rows by expert, and the
-- loop then tiles them as if they were tokens. So products gather their rows of x and dy, and take
-- each row's weights from its expert; and each token adds up its own rows of y and dx afterwards.
local needs = require("tilemlp.model.needs")
local text = require("tilemlp.text")

-- TILEMLP_DOT_UNITS in templates/bundle/kernels.h.in.
local DOT_UNITS = 128

---@param program tilemlp.Program
---@param experts { count: integer, top_k: integer }
local function declare_routing(program, experts)
  program.axes.all_tokens = { per_token = 1 }
  program.axes.all_rows = { per_token = experts.top_k }
  program.axes.bounds = { length = 4 * math.ceil((experts.count + 1) / 4) } -- in whole vectors
  local space = { name = "space", rows = "tokens", cols = "hidden", lifetime = "tile" }
  space.always, space.padded = true, true
  program:declare(space)

  local fields = {
    { "indices", "call->args->routing_indices" },
    { "weights", "call->args->routing_weights" },
    { "all_rows", "call->tokens" },
    { "tile_rows", "call->tile_tokens" },
    { "rows", "tile->tokens" },
    { "space", "space" },
  }
  for _, vector in ipairs({
    { "choices", "all_rows" },
    { "places", "all_rows" },
    { "row_weights", "all_rows", "fp32" },
    { "counts", "all_rows" },
    { "starts", "bounds" },
    { "carry_slots", "bounds" },
  }) do
    local buffer = program:declare({ name = vector[1], rows = vector[2], cols = "one" })
    buffer.format, buffer.lifetime, buffer.always = vector[3] or "int32", "call", true
    fields[#fields + 1] = { buffer.name, buffer.name .. ".data" }
  end
  table.insert(program.records, { name = "routing", struct = "tilemlp_routing", fields = fields })
end

--- The elements from one expert's part of a weight or a bias to the next one's, as C.
---@param program tilemlp.Program
---@param name string
---@return string
local function expert_stride(program, name)
  local buffer = program:buffer(name)
  local factor = buffer.packing and 2 or 1
  for _, axis in ipairs({ program.axes[buffer.rows], program.axes[buffer.cols] }) do
    factor = factor * (axis.length or axis.times or 1)
  end
  return ("%d"):format(factor) .. (program:spans(name, "units") and " * call->units" or "")
end

--- Has a product or a column sum take the routed rows expert by expert.
---@param program tilemlp.Program
---@param operation tilemlp.Operation
local function group(program, operation)
  local out, term = program:buffer(operation.outputs[1]), operation.terms[1]
  local function add(field, value)
    table.insert(operation.fields, { "group." .. field, value })
  end
  add("routing", "&routing")
  add("stride", expert_stride(program, out.param and out.name or term[2]))
  for i, side in ipairs({ "left", "right" }) do
    if term[i] and program:buffer(term[i]).gathered then
      add("gathers_" .. side, "true")
    end
  end
  if operation.bias then
    add("bias_stride", expert_stride(program, operation.bias))
  end
  if not out.param then
    return
  end

  -- A tile ends inside at most one expert, and starts inside at most one other. Blocks are the
  -- outer loop, so only one block of each is open.
  local carry = program:declare({ name = out.name .. "_carry", rows = out.rows, cols = out.cols })
  carry.format, carry.lifetime, carry.abreast, carry.is_carry = "int8", "block", 2, true
  carry.padded = true
  table.insert(operation.inputs, carry.name)
  add("carries", carry.name)

  -- Over all of a tile's experts, it has as many items as a product with the tile's rows has.
  operation.priced_as = term[2]
    and {
      m = { axis = "tokens", times = 1 },
      n = { axis = out.cols, times = 1 },
      k = { axis = out.rows, times = 1 },
    }
end

--- Moves an operation to just after another.
---@param operations tilemlp.Operation[]
---@param moved tilemlp.Operation the last one
---@param after tilemlp.Operation
local function move_up(operations, moved, after)
  for i, operation in ipairs(operations) do
    if operation == after then
      table.insert(operations, i + 1, moved)
      operations[#operations] = nil
      return
    end
  end
end

--- Has the product for y or dx write routed rows, which each token then adds up. That follows at
--- once, since other products may gather into the same space.
---@param program tilemlp.Program
---@param pass string
---@param name "y"|"dx"
---@return tilemlp.Operation product
---@return tilemlp.Operation combine
local function combine_rows(program, pass, name)
  local product, result = assert(program:writer(pass, name)), program:buffer(name)
  local rows = program:declare({ name = name .. "_rows", rows = "tokens", cols = "hidden" })
  rows.lifetime, rows.within = "tile", "space"
  result.rows, result.self_summed = "all_tokens", true
  local carry = program:declare({ name = name .. "_carry", rows = "all_tokens", cols = "hidden" })
  carry.format, carry.lifetime = "int8", "call"

  product.outputs = { rows.name }
  local inputs = { rows.name, program.dtype ~= "fp32" and carry.name or nil }
  local combine = program:append(pass, {
    kind = "combine",
    name = name .. "_combine",
    text = ("%s = each token's sum of %s"):format(name, rows.name),
    kernel = "combine",
    struct = "tilemlp_combine",
    place = "block",
    inputs = inputs,
    outputs = { name },
    fields = {
      { "routing", "routing" },
      { "first", "tile->units.start == 0" },
      { "last", "tile->units.start + tile->units.count == call->units" },
      inputs[2] and { "carry", carry.name .. ".data" },
    },
  })
  move_up(program[pass], combine, product)
  return product, combine
end

--- The routing weights meet y's rows as they are added up, and the down bias with them.
---@param program tilemlp.Program
local function combine_output(program)
  local product, combine = combine_rows(program, "forward", "y")
  combine.text = combine.text .. (product.bias and " and the bias" or "") .. ", weighted"
  table.insert(combine.fields, { "weighted", "true" })
  if product.bias then
    table.insert(combine.inputs, table.remove(product.inputs))
    table.insert(combine.fields, { "bias", product.bias .. ".data" })
    table.insert(combine.fields, { "bias_scale", text.c_float(product.scale) })
    product.bias, product.scale = nil, nil
  end
end

--- In backward they meet the activation, whose value and gradients all come out weighted. Their own
--- gradient is value . value_grad, plus dy . down_bias, so the experts' outputs are never kept.
---@param program tilemlp.Program
---@param spec tilemlp.Spec
---@return tilemlp.Operation
local function weigh_backward(program, spec)
  program.axes.dot_parts = { length = math.ceil(spec.intermediate / DOT_UNITS) }
  local dots = program:declare({ name = "dots", rows = "tokens", cols = "dot_parts" })
  dots.format, dots.lifetime, dots.padded = "fp32", "tile", true
  program:declare({
    name = "routing_grad",
    rows = "all_rows",
    cols = "one",
    tensor = "routing_grad",
    result = "routing",
    self_summed = true,
  })

  local derivative =
    assert(program:writer("backward", program.paired and "gate_up_grad" or "up_grad"))
  derivative.needs = { down = true }
  table.insert(derivative.outputs, dots.name)
  table.insert(derivative.fields, { "row_weights", "routing.row_weights + tile->tokens.start" })
  table.insert(derivative.fields, { "dots", dots.name })

  local fields = {
    { "routing", "routing" },
    { "dots", dots.name },
    { "units", "tile->units.count" },
    { "first", "tile->units.start == 0" },
    { "out", "call->args->routing_grad" },
  }
  if spec.bias then
    table.insert(fields, { "dy", "dy" })
    table.insert(fields, { "bias", "down_bias.data" })
    table.insert(fields, { "bias_scale", text.c_float(spec.output_scale) })
  end
  return program:append("backward", {
    kind = "dot",
    name = "dots_sum",
    text = "routing_grad = value . value_grad" .. (spec.bias and " + dy . down_bias" or ""),
    kernel = "sum_dots",
    struct = "tilemlp_dot_sum",
    place = "block",
    inputs = { dots.name },
    outputs = { "routing_grad" },
    fields = fields,
  })
end

--- The weights' gradients come straight after the combine, so that a target may run them beside it.
---@param program tilemlp.Program
---@param spec tilemlp.Spec
local function combine_input_gradient(program, spec)
  local product, combine = combine_rows(program, "backward", "dx")
  move_up(program.backward, weigh_backward(program, spec), product)
  local weights = {}
  for _, operation in ipairs(program.backward) do
    local result = operation.kind == "product" and program:buffer(operation.outputs[1]).result
    weights = needs.union(weights, result and needs.of(result) or nil)
  end
  table.insert(
    combine.fields,
    { "followed", { when = weights, value = "true", otherwise = "false" } }
  )
end

---@param program tilemlp.Program
---@param spec tilemlp.Spec
return function(program, spec)
  local experts = assert(spec.experts)
  program.routes = experts.top_k
  program:buffer("x").gathered, program:buffer("dy").gathered = true, true
  for _, buffer in ipairs(program.buffers) do
    if buffer.param then
      buffer.stacked, buffer.self_summed = experts.count, buffer.result and true
    end
  end
  declare_routing(program, experts)
  combine_output(program)
  combine_input_gradient(program, spec)

  for _, pass in ipairs(program.PASSES) do
    local operations, results = program[pass], {}
    for _, buffer in ipairs(program.buffers) do
      if buffer.result and program:writer(pass, buffer.name) then
        results = needs.union(results, needs.of(buffer.result))
      end
    end
    for _, operation in ipairs(operations) do
      if operation.terms then
        group(program, operation)
      end
    end
    table.insert(operations, 1, {
      kind = "sort",
      name = "routing",
      text = "the routed rows, sorted by expert",
      kernel = "sort",
      place = "call",
      inputs = {},
      outputs = { "choices", "places", "row_weights", "starts", "carry_slots" },
      fields = {},
      needs = results,
    })
  end
end

-- Rewrites a program so that its products read E4M3. docs/fp8.md has the recipe.
--
-- Tensor cores read FP8 only along the summed axis, so a factor gets a copy for each axis that it
-- is summed over: x_by_hidden, x_by_tokens. The activation's kernels write their own results'
-- copies. The caller's tensors are cast in two rounds. The copies by hidden come first, and their
-- norms set the scales of the activation's results. The other copies meet one of those results,
-- whose scales along the summed axis they take on before they are rounded.
local Program = require("tilemlp.model.program")
local Scales = require("tilemlp.lower.fp8_scales")
local adapted_norms = require("tilemlp.lower.fp8_norms")
local needs = require("tilemlp.model.needs")

-- TILEMLP_FP8_ALIGNMENT and TILEMLP_FP8_SLAB in templates/bundle/kernels.h.in.
local ALIGNMENT, SLAB = 16, 8

---@class tilemlp.Copy
---@field buffer tilemlp.Buffer
---@field of tilemlp.Buffer
---@field partner? string what it is multiplied with
---@field needs tilemlp.Needs

---@class tilemlp.Fp8Pass the rewrite of one pass
---@field program tilemlp.Program
---@field scales tilemlp.Scales
---@field copies tilemlp.Copy[]
local Rewrite = {}
Rewrite.__index = Rewrite

local LIFETIMES = { weights = "call", x = "tile", dy = "tile" }

--- The copy of a buffer that keeps the axis `rows`, and is summed over its other one.
---@param name string
---@param rows string
---@param reader tilemlp.Needs
---@param partner? string
---@return string
function Rewrite:copy(name, rows, reader, partner)
  local program = self.program
  local of, depth = program:buffer(name), program:depth(name, rows)
  local copy_name = name .. "_by_" .. depth
  for _, copy in ipairs(self.copies) do
    if copy.buffer.name == copy_name then
      copy.needs = needs.union(copy.needs, reader)
      return copy_name
    end
  end
  local buffer = program:find(copy_name)
    or program:declare({ name = copy_name, rows = rows, cols = depth })
  buffer.format, buffer.slab = "e4m3", SLAB
  buffer.lifetime = LIFETIMES[of.tensor] or "block"
  table.insert(self.copies, { buffer = buffer, of = of, partner = partner, needs = reader })
  return copy_name
end

---@param product tilemlp.Operation
function Rewrite:product(product)
  local out, first = self.program:buffer(product.outputs[1]), product.terms[1]
  table.insert(product.fields, { "row_scales", (self.scales:along(first[1], out.rows)) })
  table.insert(product.fields, { "col_scales", (self.scales:along(first[2], out.cols)) })
  product.inputs = {}
  for i, term in ipairs(product.terms) do
    local left = self:copy(term[1], out.rows, product.needs, term[2])
    local right = self:copy(term[2], out.cols, product.needs, term[1])
    product.terms[i] = { left, right }
    table.insert(product.inputs, left)
    table.insert(product.inputs, right)
  end
  product.inputs[#product.inputs + 1] = product.bias
  for _, term in ipairs(product.thin_terms or {}) do
    table.insert(product.inputs, term[1])
    table.insert(product.inputs, term[2])
  end
end

--- The activation's results exist only as codes, so a thin product widens those to 16 bits.
---@param thin tilemlp.Operation
function Rewrite:thin(thin)
  local wide = self.program:buffer(thin.inputs[1])
  if wide.tensor then
    return
  end
  local copy = self:copy(wide.name, "tokens", thin.needs)
  thin.inputs[1] = copy
  for _, field in ipairs(thin.fields) do
    field[2] = field[1] == "wide" and copy or field[2]
  end
  table.insert(thin.fields, { "token_scales", (self.scales:along(wide.name, "tokens")) })
  table.insert(thin.fields, { "col_scales", (self.scales:along(wide.name, wide.cols)) })
end

--- A column sum of one of the activation's results becomes a row sum of its copy by tokens.
---@param sum tilemlp.Operation
function Rewrite:sum(sum)
  local source = self.program:buffer(sum.inputs[1])
  if source.tensor then
    return
  end
  local copy = self:copy(source.name, source.cols, sum.needs)
  sum.kernel, sum.struct, sum.inputs = "sum_rows", "tilemlp_row_sum", { copy }
  sum.fields = {
    { "in", copy },
    { "scales", (self.scales:along(source.name, source.cols)) },
    { "depth_scales", (self.scales:along(source.name, "tokens")) },
  }
end

--- While gate and up are recomputed, value_grad waits as bf16 in two copies, half in each. Those
--- are the very ones that its results then replace, or else one of its own.
---@param map tilemlp.Operation the derivative
---@param grads string[] its results
function Rewrite:host_value_grad(map, grads)
  local program = self.program
  local second = grads[2] or (program.paired and grads[1]) or "value_grad"
  map.recompute_inputs = { self:copy(grads[1], "tokens", {}), self:copy(second, "tokens", {}) }
  local halves = { map.recompute_inputs[1], map.recompute_inputs[2] }
  if program.paired then
    halves[2] = "next_piece(" .. halves[2] .. ")"
  end
  table.insert(map.fields, { "value_grad_halves", halves })
end

--- Has a map write the copies of its results that the pass reads.
---@param map tilemlp.Operation
function Rewrite:map(map)
  local results, is_derivative = map.outputs, map.kernel == "activate_grad"
  local field = is_derivative and "pre_grad" or "value"
  map.outputs, map.fields = {}, { map.fields[1] }
  for _, transposed in ipairs({ false, true }) do
    local operands = {}
    for _, copy in ipairs(self.copies) do
      local index = (copy.of.name == results[1] and 1) or (copy.of.name == results[2] and 2)
      if index and (copy.buffer.cols == "tokens") == transposed then
        local name = copy.buffer.name
        table.insert(map.outputs, name)
        -- A copy that hosts value_grad has its place even where nothing reads it.
        local hosts = is_derivative and not transposed
        operands[index] = hosts and { when = copy.needs, value = name, otherwise = "none" } or name
      end
    end
    if operands[1] then
      local name = (transposed and "transposed_" or "") .. field
      table.insert(map.fields, { name, is_derivative and operands or operands[1] })
    end
  end
  if is_derivative then
    self:host_value_grad(map, results)
  end
  table.insert(map.fields, { "token_scales", "token_scales" })
  table.insert(map.fields, { "unit_scales", "unit_scales" })
end

---@param group tilemlp.Copy[] copies that share their scales
---@return tilemlp.Operation
function Rewrite:cast(group)
  local first = group[1]
  local cast = {
    kind = "cast",
    name = first.buffer.name .. "_cast",
    kernel = "cast",
    struct = "tilemlp_cast",
    place = first.buffer.lifetime,
    inputs = {},
    outputs = {},
    needs = first.needs,
  }
  local from, depth_scales = {}, {}
  for i, copy in ipairs(group) do
    local source, depth = copy.of.name, copy.buffer.cols
    cast.inputs[i], cast.outputs[i] = source, copy.buffer.name
    from[i] = copy.of.cols == depth and source or "tilemlp_transposed(" .. source .. ")"
    depth_scales[i] = depth ~= "hidden" and self.scales:along(assert(copy.partner), depth) or nil
  end

  -- In a tied gradient dy joins x, which another gradient may need alone.
  local last = group[#group]
  local terms = needs.key(last.needs) == needs.key(first.needs) and ("%d"):format(#group)
    or { when = last.needs, value = "2", otherwise = "1" }
  local scales, norms = self.scales:along(first.of.name, first.buffer.rows)
  cast.text = table.concat(cast.outputs, ", ")
    .. " = "
    .. table.concat(cast.inputs, ", ")
    .. " in E4M3"
  cast.fields = {
    { "terms", terms },
    { "from", from },
    { "to", cast.outputs },
    { "scales", scales },
    norms and { "norms", norms } or { "depth_scales", depth_scales },
  }
  return cast
end

--- Appends one round of casts to `operations`.
---@param operations tilemlp.Operation[]
---@param place "call"|"tile"
---@param by_hidden boolean
function Rewrite:cast_round(operations, place, by_hidden)
  local groups, group_of = {}, {}
  for _, copy in ipairs(self.copies) do
    if copy.buffer.lifetime == place and (copy.buffer.cols == "hidden") == by_hidden then
      local scales = self.scales:along(copy.of.name, copy.buffer.rows)
      if not group_of[scales] then
        group_of[scales] = {}
        groups[#groups + 1] = group_of[scales]
      end
      table.insert(group_of[scales], copy)
    end
  end
  for _, group in ipairs(groups) do
    operations[#operations + 1] = self:cast(group)
  end
end

--- The casts and scales that come before everything else. Backward casts the projections' factors
--- even where their results were kept, because it needs their scales.
---@param norms tilemlp.Operation[] these edit the units' norms
---@return tilemlp.Operation[]
function Rewrite:preparation(norms)
  local operations, any = {}, {}
  for _, copy in ipairs(self.copies) do
    any = needs.union(any, copy.needs)
  end
  for _, round in ipairs({ { "call", "unit" }, { "tile", "token" } }) do
    local place, axis = round[1], round[2]
    self:cast_round(operations, place, true)
    for _, operation in ipairs(place == "call" and norms or {}) do
      operations[#operations + 1] = operation
    end
    operations[#operations + 1] = {
      kind = "scale",
      name = axis .. "_scales",
      text = ("each %s's factor in the scales of the activation's results"):format(axis),
      kernel = "scale_" .. axis .. "s",
      place = place,
      inputs = {},
      outputs = {},
      fields = {},
      needs = any,
    }
    self:cast_round(operations, place, false)
  end
  return operations
end

---@param program tilemlp.Program
---@param scales tilemlp.Scales
---@param operations tilemlp.Operation[]
---@return tilemlp.Operation[]
local function rewrite_pass(program, scales, operations)
  local rewrite = setmetatable({ program = program, scales = scales, copies = {} }, Rewrite)
  local norms = adapted_norms(program, scales, operations)
  for _, kind in ipairs({ "product", "thin", "sum", "map" }) do
    for _, operation in ipairs(operations) do
      if operation.kind == kind then
        rewrite[kind](rewrite, operation)
      end
    end
  end
  -- What the model prepares once per call, such as the factors' copies, stays at the front.
  local rewritten, front = rewrite:preparation(norms), 0
  for _, operation in ipairs(operations) do
    front = front + (operation.place == "call" and 1 or 0)
    table.insert(rewritten, operation.place == "call" and front or #rewritten + 1, operation)
  end
  return rewritten
end

---@param program tilemlp.Program
return function(program)
  local derivative =
    assert(program:writer("backward", program.paired and "gate_up_grad" or "up_grad"))
  local scales = Scales.new(program, derivative)

  -- The activation's inputs are plain sums of codes, which reach memory only to be kept.
  for _, name in ipairs(derivative.inputs) do
    local buffer = program:buffer(name)
    buffer.lifetime, buffer.format, buffer.slab = nil, "bf16", ALIGNMENT
  end
  program.alignment, program.fused_only = ALIGNMENT, true

  -- Only the derivative's kernel reads what was kept, and it takes the scales from its own weights.
  program.keep_needs, program.keep_binds_weights = derivative.needs, true

  for _, pass in ipairs(Program.PASSES) do
    program[pass] = rewrite_pass(program, scales, program[pass])
  end
end

-- LoRA, as an edit of the dense layer: out = in weight^T + low B^T, low = scale dropout(in) A^T.
--
-- `low` and its gradient are as narrow as the rank, so the products that make them, and the
-- factors' gradients, are thin: they take as long as reading their one wide operand. A product that
-- reads one of them gets it as a thin term. Each block of units makes its own part of whatever sums
-- over units, so blocks may come in any order.
local adapter = require("tilemlp.spec.adapter")

---@class tilemlp.Adapted one projection, and the names that it goes by
---@field weight string the parameter that has the adapter, which two projections may share
---@field name string
---@field input string
---@field output string
---@field shares? boolean the projection before has the same A, and so the same `low`

---@param program tilemlp.Program
---@param ranks table<string, integer>
---@return tilemlp.Adapted[] before the activation
---@return tilemlp.Adapted[] after it
local function find_adapted(program, ranks)
  local expanding = {}
  for _, name in ipairs({ "gate", "up", "gate_up" }) do
    local weight = ranks[name] and name or "gate_up"
    if ranks[weight] and program:find(name) then
      local shares = expanding[1] ~= nil and expanding[1].weight == weight
      local one = { weight = weight, name = name, input = "x", output = name, shares = shares }
      expanding[#expanding + 1] = one
    end
  end
  local down = { weight = "down", name = "down", input = "value", output = "y" }
  return expanding, { ranks.down and down or nil }
end

--- Kernels read a factor from a copy in the weights' type, with a row for each index of the rank.
---@param program tilemlp.Program
---@param one tilemlp.Adapted
---@param rank integer
---@param format? string the factors'
local function declare_buffers(program, one, rank, format)
  local axis = one.weight .. "_rank"
  local function scratch(name, rows, cols, lifetime)
    program:declare({ name = name, rows = rows, cols = cols, lifetime = lifetime, padded = true })
  end
  program.axes[axis] = { length = rank }
  if not one.shares then
    local a, into = one.weight .. "_a", program:buffer(one.input).cols
    program:declare_param(a, a, axis, into)
    program:buffer(a).format = format
    scratch(a .. "_copy", axis, into, "call")
    scratch(one.weight .. "_low", "tokens", axis, "block")
    scratch(one.weight .. "_low_grad", "tokens", axis, "block")
  end
  local b, out = one.name .. "_b", program:buffer(one.output).cols
  local packing = one.name ~= one.weight and program:buffer(one.name .. "_weight").packing or nil
  program:declare_param(b, one.weight .. "_b", out, axis, packing)
  program:buffer(b).format = format
  scratch(b .. "_copy", axis, out, "call")
end

---@param factor string
---@param transposed boolean
---@return table
local function copy_of(factor, transposed)
  local from = transposed and "tilemlp_transposed(" .. factor .. ")" or factor
  return {
    kind = "cast",
    name = factor .. "_cast",
    text = ("%s_copy = %s%s"):format(factor, factor, transposed and "^T" or ""),
    kernel = "copy_factors",
    struct = "tilemlp_factor_copy",
    batched = true,
    place = "call",
    inputs = { factor },
    outputs = { factor .. "_copy" },
    fields = { { "from", from }, { "to", factor .. "_copy" } },
  }
end

--- The mask on a projection's input, as C.
---@param one tilemlp.Adapted
---@return string
local function mask_of(one)
  local col = one.input == "x" and "0" or "tile->units.start"
  return ("mask_of(call, tile, TILEMLP_%s, %s)"):format(one.weight:upper(), col)
end

local EQUATIONS =
  { LOW = "%s = scale * %s * %s^T", A_GRAD = "%s = %s^T * %s", B_GRAD = "%s = %s^T * %s" }

---@param one tilemlp.Adapted
---@param form "LOW"|"A_GRAD"|"B_GRAD"
---@param out string
---@param wide string
---@param thin string
---@return table
local function thin_product(one, form, out, wide, thin)
  local masked, is_low = wide == one.input, form == "LOW"
  local adds = is_low and not masked and one.shares
  local first, second = masked and "dropout(" .. wide .. ")" or wide, thin
  if form == "A_GRAD" then
    first, second = second, first
  end
  local sum = ("{.out = %s%s}"):format(out, adds and ", .add = true" or "")
  local fields = { { "form", "TILEMLP_" .. form }, { "sum", is_low and sum or out .. ".sum" } }
  fields[3], fields[4] = { "wide", wide }, { "thin", thin }
  fields[#fields + 1] = is_low
      and { "scale", ("scale_of(call, TILEMLP_%s)"):format(one.weight:upper()) }
    or nil
  fields[#fields + 1] = (wide == "x" or wide == "dy") and { "of_input", "true" } or nil
  fields[#fields + 1] = masked and { "mask", mask_of(one) } or nil
  return {
    kind = "thin",
    name = out .. (adds and "_rest" or "_product"),
    text = EQUATIONS[form]:format(out, first, second):gsub(" = ", adds and " += " or "%0"),
    kernel = "multiply_thin",
    struct = "tilemlp_thin_product",
    batched = true,
    place = "block",
    terms = { { wide, thin } },
    inputs = { wide, thin, adds and out or nil },
    outputs = { out },
    fields = fields,
  }
end

--- Adds low * factor to the product that makes `out`, under the adapter's mask if it is given.
---@param program tilemlp.Program
---@param pass string
---@param out string
---@param low string
---@param factor string
---@param masked_by? tilemlp.Adapted
local function add_thin_term(program, pass, out, low, factor, masked_by)
  local product = assert(program:writer(pass, out))
  local term = { low, factor, mask = masked_by and mask_of(masked_by) }
  product.thin_terms = product.thin_terms or {}
  table.insert(product.thin_terms, term)
  table.insert(product.inputs, low)
  table.insert(product.inputs, factor)
end

---@param one tilemlp.Adapted
---@return table
local function low_of(one)
  return thin_product(one, "LOW", one.weight .. "_low", one.input, one.weight .. "_a_copy")
end

---@param program tilemlp.Program
---@param expanding tilemlp.Adapted[]
---@param down? tilemlp.Adapted
local function edit_forward(program, expanding, down)
  local first = program.forward[1]
  for _, one in ipairs(expanding) do
    if not one.shares then
      program:insert("forward", low_of(one), first)
    end
    add_thin_term(program, "forward", one.output, one.weight .. "_low", one.name .. "_b_copy")
  end
  if down then
    program:insert("forward", low_of(down), assert(program:writer("forward", "y")))
    add_thin_term(program, "forward", "y", "down_low", "down_b_copy")
  end
end

--- Thin products that read the same wide operand are neighbours, so that a target can read it once.
--- Those that read x or dy come first or last, where they can run beside a tile's last product.
---@param program tilemlp.Program
---@param expanding tilemlp.Adapted[]
---@param down? tilemlp.Adapted
local function edit_backward(program, expanding, down)
  local first, dx = program.backward[1], assert(program:writer("backward", "dx"))
  local function add(before, ...)
    program:insert("backward", thin_product(...), before)
  end
  if down then
    add(first, down, "LOW", "down_low_grad", "dy", "down_b_copy")
    add_thin_term(program, "backward", "value_grad", "down_low_grad", "down_a_copy", down)
    program:insert("backward", low_of(down), dx)
    add(dx, down, "A_GRAD", "down_a_grad", "value", "down_low_grad")
  end
  for _, one in ipairs(expanding) do
    local low, grad, b = one.weight .. "_low", one.output .. "_grad", one.name .. "_b"
    if not one.shares then
      program:insert("backward", low_of(one), first)
      add_thin_term(program, "backward", "dx", low .. "_grad", one.weight .. "_a_copy", one)
    end
    add_thin_term(program, "backward", one.output, low, b .. "_copy")
    add(dx, one, "LOW", low .. "_grad", grad, b .. "_copy")
    add(dx, one, "B_GRAD", b .. "_grad", grad, low)
  end
  for _, one in ipairs(expanding) do
    if not one.shares then
      local a, low = one.weight .. "_a", one.weight .. "_low"
      program:append("backward", thin_product(one, "A_GRAD", a .. "_grad", "x", low .. "_grad"))
    end
  end
  if down then
    program:append("backward", thin_product(down, "B_GRAD", "down_b_grad", "dy", "down_low"))
  end
end

---@param program tilemlp.Program
---@param spec tilemlp.Spec
return function(program, spec)
  local ranks = adapter.ranks(spec)
  local expanding, contracting = find_adapted(program, ranks)
  local format = spec.adapter.dtype ~= spec.dtype and spec.adapter.dtype or nil
  local factors = {}
  for _, list in ipairs({ expanding, contracting }) do
    for _, one in ipairs(list) do
      declare_buffers(program, one, ranks[one.weight], format)
      factors[#factors + 1] = not one.shares and { one.weight .. "_a", false } or nil
      factors[#factors + 1] = { one.name .. "_b", true }
    end
  end
  edit_forward(program, expanding, contracting[1])
  edit_backward(program, expanding, contracting[1])
  for _, pass in ipairs(program.PASSES) do
    local first = program[pass][1]
    for _, factor in ipairs(factors) do
      program:insert(pass, copy_of(factor[1], factor[2]), first)
    end
  end
end

-- An operation as C: the struct that its kernel takes, under a comment that says what it does.
local c = require("tilemlp.emit.c")
local equation = require("tilemlp.model.equation")
local text = require("tilemlp.text")

local operations = {}

local CONDITIONS = {
  fused = "call->queue.fused",
  kept = "tile->kept",
  first_block = "tile->units.start == 0",
  new_units = "tile->new_units",
}

---@param when tilemlp.Needs|string
---@param masks tilemlp.Masks
---@return string
function operations.condition(when, masks)
  return type(when) == "table" and "tilemlp_wants(call, " .. masks:of(when) .. ")"
    or CONDITIONS[when]
end

---@param operand any a tilemlp.Operand
---@param masks tilemlp.Masks
---@return string|string[]
local function print_operand(operand, masks)
  if type(operand) == "string" then
    return operand
  elseif operand.when then
    local condition = operations.condition(operand.when, masks)
    return ("%s ? %s : %s"):format(condition, operand.value, operand.otherwise)
  end
  local items = {}
  for i, item in ipairs(operand) do
    items[i] = print_operand(item, masks)
  end
  return items
end

--- Appends `fields`, printed, to `list`.
---@param list table[]
---@param fields tilemlp.Fields
---@param masks tilemlp.Masks
---@return table[]
function operations.print_fields(list, fields, masks)
  for _, field in ipairs(fields) do
    list[#list + 1] = { field[1], print_operand(field[2], masks) }
  end
  return list
end

--- Whether an operation adds to one of the caller's gradients, or to a y that stays open.
---@param program tilemlp.Program
---@param operation tilemlp.Operation
---@return boolean
function operations.adds_share(program, operation)
  local out = operation.terms and program:buffer(operation.outputs[1]) or {}
  return out.result ~= nil and not out.self_summed and (out.result ~= "y" or out.open_in ~= nil)
end

---@param program tilemlp.Program
---@param operation tilemlp.Operation
---@return string
local function destination(program, operation)
  local out = program:buffer(operation.outputs[1])
  if operations.adds_share(program, operation) then
    return out.name .. ".sum"
  elseif out.self_summed and out.result ~= "y" then
    return out.name
  elseif (out.format or program.dtype) == "fp32" then
    return ("{.out = %s, .fp32 = true}"):format(out.name)
  end
  local fp32 = out.result == "y" and ", .fp32 = call->y.element_bytes == 4" or ""
  return ("{.out = %s%s}"):format(out.name, fp32)
end

--- For each kind of operation, the fields that come before its own.
---@type table<string, fun(program: tilemlp.Program, operation: tilemlp.Operation): table[]>
local leading = {}

function leading.product(program, product)
  local out, left, right = program:buffer(product.outputs[1]), {}, {}
  local function factor(name, as_stored)
    return as_stored and name or "tilemlp_transposed(" .. name .. ")"
  end
  for i, term in ipairs(product.terms) do
    left[i] = factor(term[1], program:buffer(term[1]).rows == out.rows)
    right[i] = factor(term[2], program:buffer(term[2]).cols == out.cols)
  end
  local fields = {
    { "sum", destination(program, product) },
    { "terms", ("%d"):format(#left) },
    { "left", left },
    { "right", right },
  }
  if product.bias then
    local bias = product.bias .. ".data"
    fields[5] =
      { "bias", out.open_in and CONDITIONS.first_block .. " ? " .. bias .. " : NULL" or bias }
    fields[6] = { "bias_scale", text.c_float(product.scale) }
  end
  for i, term in ipairs(product.thin_terms or {}) do
    fields[#fields + 1] = { ("thin[%d]"):format(i - 1), { term[1], term[2], term.mask or "{0}" } }
  end
  return fields
end

function leading.sum(program, sum)
  return { { "sum", destination(program, sum) }, { "scale", text.c_float(sum.scale) } }
end

function leading.combine(program, combine)
  return { { "sum", destination(program, combine) } }
end

function leading.map()
  return { { "rows", "tile->tokens.count" }, { "units", "tile->units.count" } }
end

--- An operation without a struct of its own passes the record that it is named after.
---@param program tilemlp.Program
---@param operation tilemlp.Operation
---@param masks tilemlp.Masks
---@param width integer
---@return string[]
function operations.declare(program, operation, masks, width)
  local lines = c.comment(equation(program, operation), width)
  local struct = operation.kind == "product" and "tilemlp_product" or operation.struct
  if not struct then
    return lines
  end
  local fields = leading[operation.kind] and leading[operation.kind](program, operation) or {}
  operations.print_fields(fields, operation.fields, masks)
  local open = ("const %s %s = "):format(struct, operation.name)
  return c.append(lines, c.initialiser(open, fields, ";", width))
end

return operations

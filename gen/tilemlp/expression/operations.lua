-- The primitive operations of a formula, by what they compute on numbers.

---@class tilemlp.Node
---@field op string "constant", "input", an operation, or a built-in activation
---@field value? number of a constant
---@field name? string of an input; on other nodes, what to call the result
---@field body? tilemlp.Node what a built-in activation stands for
---@field id? integer the order of creation in a simplified graph
---@field [integer] tilemlp.Node the operands

---@type table<string, fun(...: number): number>
local operations = {
  exp = math.exp,
  log = math.log,
  sqrt = math.sqrt,
  abs = math.abs,
  min = math.min,
  max = math.max,
}

function operations.neg(a)
  return -a
end

function operations.recip(a)
  return 1 / a
end

function operations.relu(a)
  return math.max(a, 0)
end

function operations.clamp(a, low, high)
  return math.min(math.max(a, low), high)
end

function operations.sigmoid(a)
  return 1 / (1 + math.exp(-a))
end

-- log(1 + exp(a)), without an overflow of exp or the loss of a small exp(a) beside the 1.
function operations.softplus(a)
  local decay = math.exp(-math.abs(a))
  return math.max(a, 0) + (decay < 1e-5 and decay - decay * decay / 2 or math.log(1 + decay))
end

function operations.tanh(a)
  if math.abs(a) < 1e-3 then
    return a - a * a * a / 3
  end
  return 1 - 2 / (math.exp(2 * a) + 1)
end

-- A series of terms of one sign, so nothing cancels; past 6 the result is 1 in a double.
function operations.erf(a)
  if math.abs(a) > 6 then
    return a > 0 and 1.0 or -1.0
  end
  local term, sum = a, a
  for n = 1, 150 do
    term = term * 2 * a * a / (2 * n + 1)
    sum = sum + term
  end
  return 2 / math.sqrt(math.pi) * math.exp(-a * a) * sum
end

return operations

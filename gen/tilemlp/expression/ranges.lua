-- Finds the nodes of a simplified graph that may be infinite in fp32 while the inputs are not: an
-- exp or a product that overflows, and a log or a reciprocal of zero. It uses interval arithmetic,
-- so it may name a node that is always finite, but it misses none.
local operations = require("tilemlp.expression.operations")

-- Inputs are taken to be within LARGEST_INPUT of zero. A value counts as infinite from HUGE up,
-- and as zero below 1 / HUGE, which leaves its slope some room within fp32.
local LARGEST_INPUT, HUGE = 2 ^ 32, 2 ^ 100

---@alias tilemlp.Range { low: number, high: number }

--- Each rule gets its operands' ranges. An operation that has none is increasing.
---@type table<string, fun(a: tilemlp.Range, b: tilemlp.Range): number, number>
local rules = {}

function rules.add(a, b)
  return a.low + b.low, a.high + b.high
end

function rules.mul(a, b)
  local low, high = math.huge, -math.huge
  for _, x in ipairs({ a.low, a.high }) do
    for _, y in ipairs({ b.low, b.high }) do
      local product = (x == 0 or y == 0) and 0 or x * y
      low, high = math.min(low, product), math.max(high, product)
    end
  end
  local is_square = a == b
  return is_square and math.max(low, 0) or low, high
end

function rules.min(a, b)
  return math.min(a.low, b.low), math.min(a.high, b.high)
end

function rules.max(a, b)
  return math.max(a.low, b.low), math.max(a.high, b.high)
end

function rules.log(a)
  return a.low < 1 / HUGE and -math.huge or math.log(a.low), math.log(math.max(a.high, 1))
end

function rules.recip(a)
  if a.low <= 0 and a.high >= 0 then
    return -math.huge, math.huge
  end
  return 1 / a.high, 1 / a.low
end

---@param root tilemlp.Node
---@return table<tilemlp.Node, true> unbounded among `root` and all that it needs
return function(root)
  local ranges, unbounded = {}, {}
  local function range_of(node)
    if not ranges[node] then
      local a, b = node[1] and range_of(node[1]), node[2] and range_of(node[2])
      local low, high = node.value or -LARGEST_INPUT, node.value or LARGEST_INPUT
      if rules[node.op] then
        low, high = rules[node.op](a, b)
      elseif a then
        low, high = operations[node.op](a.low), operations[node.op](a.high)
      end
      low = low > -HUGE and math.min(low, HUGE) or -math.huge
      high = high < HUGE and math.max(high, -HUGE) or math.huge
      ranges[node] = { low = low, high = high }
      unbounded[node] = low == -math.huge or high == math.huge or nil
    end
    return ranges[node]
  end
  range_of(root)
  return unbounded
end

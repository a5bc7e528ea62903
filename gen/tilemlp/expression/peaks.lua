-- Where FP8's recipe must sample an activation, besides at the ends of a range, to find the largest
-- value and slopes within it. A formula is scanned outwards from zero along each of its inputs.
local operations = require("tilemlp.expression.operations")

local STEPS_PER_OCTAVE, FIRST_OCTAVE, LAST_OCTAVE = 32, -6, 8
local OTHER_INPUT = { 1, -1, 4, -4 }

-- How far above the samples the value, and each slope, may be. A slope is multiplied by dA, whose
-- bound has room to spare.
local TOLERANCES = { 1.05, 1.5, 1.5 }
local NEGLIGIBLE = 1e-9

---@type table<string, fun(a: any, b: any, c: any): any>
local simplified = setmetatable({
  add = function(a, b)
    return a + b
  end,
  mul = function(a, b)
    return a * b
  end,
  min = function(a, b)
    return math.min(a, b)
  end,
  max = function(a, b)
    return math.max(a, b)
  end,
  le = function(a, b)
    return a <= b
  end,
  ge = function(a, b)
    return a >= b
  end,
  eq = function(a, b)
    return a == b
  end,
  select = function(condition, yes, no)
    return condition and yes or no
  end,
  unless_zero = function(guard, value)
    return guard == 0 and 0 or value
  end,
}, { __index = operations })

--- The roots' magnitudes, with zero for one that is not finite.
---@param roots tilemlp.Node[]
---@param inputs table<string, number>
---@return number[]
local function magnitudes(roots, inputs)
  local known = {}
  local function evaluate(node)
    if known[node] == nil then
      local operands = {}
      for i, operand in ipairs(node) do
        operands[i] = evaluate(operand)
      end
      known[node] = node.value
        or node.op == "input" and inputs[node.name]
        or simplified[node.op](operands[1], operands[2], operands[3])
    end
    return known[node]
  end
  local sizes = {}
  for i, root in ipairs(roots) do
    local size = math.abs(evaluate(root))
    sizes[i] = size < math.huge and size or 0
  end
  return sizes
end

--- Adds to `samples` the points that they miss along one line.
---@param at fun(x: number): number[]
---@param samples number[]
local function scan(at, samples)
  local sampled, largest, where = {}, { 0, 0, 0 }, {}
  for step = FIRST_OCTAVE * STEPS_PER_OCTAVE, LAST_OCTAVE * STEPS_PER_OCTAVE do
    local range = 2 ^ (step / STEPS_PER_OCTAVE)
    local above, below = at(range), at(-range)
    for i, tolerance in ipairs(TOLERANCES) do
      local seen = math.max(above[i], below[i])
      if seen > largest[i] then
        largest[i], where[i] = seen, above[i] >= below[i] and range or -range
      end
      for _, x in ipairs(samples) do
        sampled[x] = sampled[x] or at(x)
        seen = math.abs(x) <= range and math.max(seen, sampled[x][i]) or seen
      end
      if largest[i] > tolerance * seen + NEGLIGIBLE then
        samples[#samples + 1] = where[i]
      end
    end
  end
end

---@param roots tilemlp.Node[] the value, and the gradients of gate and of up
---@return number[]
return function(roots)
  local samples = { 0, 1, -1 }
  for _, other in ipairs(OTHER_INPUT) do
    scan(function(x)
      return magnitudes(roots, { gate = x, up = other, grad = 1 })
    end, samples)
    scan(function(x)
      return magnitudes(roots, { gate = other, up = x, grad = 1 })
    end, samples)
  end
  return samples
end

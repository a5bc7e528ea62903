-- A graph of expressions that is simplified as it is built. Equal expressions are one node, so
-- sharing needs no pass of its own.
--
-- The rules count an epilogue's cost: a multiply-add is one instruction, a special function many.
-- There is no subtraction or negation: both are products with a constant, and a product's constant
-- is its first operand.
local operations = require("tilemlp.expression.operations")

---@class tilemlp.Graph
---@field nodes table<string, tilemlp.Node> by operation and operands
---@field count integer
---@field paid table<tilemlp.Node, boolean> computed anyway: free to reuse, wasteful to take apart
local Graph = {}
Graph.__index = Graph

-- How far into a product the rules look; it bounds their time on any input.
local REACH = 3

---@return tilemlp.Graph
function Graph.new()
  return setmetatable({ nodes = {}, count = 0, paid = {} }, Graph)
end

---@param key string
---@param node tilemlp.Node
---@return tilemlp.Node
function Graph:intern(key, node)
  if not self.nodes[key] then
    self.count = self.count + 1
    node.id = self.count
    self.nodes[key] = node
  end
  return self.nodes[key]
end

---@param node tilemlp.Node
---@return string
local function key_of(node)
  local ids = {}
  for i, operand in ipairs(node) do
    ids[i] = operand.id
  end
  if node.op == "add" or node.op == "mul" then
    table.sort(ids)
  end
  return node.op .. " " .. table.concat(ids, " ")
end

--- The node as given, with no rule applied.
---@param op string
---@param ... tilemlp.Node
---@return tilemlp.Node
function Graph:node(op, ...)
  local node = { op = op, ... }
  return self:intern(key_of(node), node)
end

---@param value number
---@return tilemlp.Node
function Graph:constant(value)
  value = value == 0 and 0.0 or value + 0.0
  return self:intern(string.format("%.17g", value), { op = "constant", value = value })
end

---@param name string
---@return tilemlp.Node
function Graph:input(name)
  return self:intern("input " .. name, { op = "input", name = name })
end

--- Marks `node` and all that it needs as computed anyway.
---@param node tilemlp.Node
function Graph:pay(node)
  if not self.paid[node] then
    self.paid[node] = true
    for _, operand in ipairs(node) do
      self:pay(operand)
    end
  end
end

---@param node tilemlp.Node
---@return number coefficient
---@return tilemlp.Node rest
local function split(node)
  if node.op == "mul" and node[1].value then
    return node[1].value, node[2]
  end
  return 1.0, node
end

--- For `condition ? x : 0` or `condition ? 0 : x`, the position of x.
---@param node tilemlp.Node
---@return integer?
local function live_arm(node)
  if node.op == "select" then
    return (node[3].value == 0 and 2) or (node[2].value == 0 and 3) or nil
  end
end

--- `mask` with `value` in place of its live arm.
---@param mask tilemlp.Node
---@param value tilemlp.Node
---@return tilemlp.Node
function Graph:masked(mask, value)
  if live_arm(mask) == 2 then
    return self:select(mask[1], value, mask[3])
  end
  return self:select(mask[1], mask[2], value)
end

---@param condition tilemlp.Node
---@param yes tilemlp.Node
---@param no tilemlp.Node
---@return tilemlp.Node
function Graph:select(condition, yes, no)
  return yes == no and yes or self:node("select", condition, yes, no)
end

--- `factor * node`, if a multiply-add inside `node` can take the factor for nothing.
---@param factor number
---@param node tilemlp.Node
---@param reach integer
---@return tilemlp.Node?
function Graph:absorb(factor, node, reach)
  if self.paid[node] or reach == 0 then
    return nil
  elseif node.op == "add" and node[2].value then
    return self:add(self:scale(factor, node[1]), self:constant(factor * node[2].value))
  elseif node.op == "mul" and node[1] ~= node[2] then
    for i = 2, 1, -1 do
      local scaled = self:absorb(factor, node[i], reach - 1)
      if scaled then
        return self:node("mul", node[3 - i], scaled)
      end
    end
  end
end

---@param factor number
---@param node tilemlp.Node
---@return tilemlp.Node
function Graph:scale(factor, node)
  if node.value or factor == 0 then
    return self:constant(factor * (node.value or 0))
  elseif live_arm(node) then
    return self:masked(node, self:scale(factor, node[live_arm(node)]))
  end
  local coefficient, rest = split(node)
  factor = factor * coefficient
  if factor == 1 then
    return rest
  end
  return self:absorb(factor, rest, REACH) or self:node("mul", self:constant(factor), rest)
end

--- Finds a factor f of `product` for which `a * f` is computed anyway.
---@param a tilemlp.Node
---@param product tilemlp.Node
---@param reach integer
---@return tilemlp.Node? a_times_f
---@return tilemlp.Node? rest the product without f
function Graph:regroup(a, product, reach)
  if product.op ~= "mul" or self.paid[product] or reach == 0 then
    return nil
  end
  for i = 1, 2 do
    local known, other = self.nodes[key_of({ op = "mul", a, product[i] })], product[3 - i]
    if self.paid[known] then
      return known, other
    end
    local deeper, rest = self:regroup(a, product[i], reach - 1)
    if rest then
      return deeper, self:node("mul", rest, other)
    end
  end
end

---@param a tilemlp.Node
---@param b tilemlp.Node
---@return tilemlp.Node
function Graph:mul(a, b)
  if b.value or (live_arm(b) and not a.value) then
    a, b = b, a
  end
  if a.value then
    return self:scale(a.value, b)
  elseif live_arm(a) then
    -- Masks move outward: a kink costs one select, and yields zero even beside an infinity.
    return self:masked(a, self:mul(b, a[live_arm(a)]))
  end
  local a_coefficient, a_rest = split(a)
  local b_coefficient, b_rest = split(b)
  local known, rest = self:regroup(a_rest, b_rest, REACH)
  local product = self:node("mul", known or a_rest, rest or b_rest)
  return self:scale(a_coefficient * b_coefficient, product)
end

---@param a tilemlp.Node
---@param b tilemlp.Node
---@return tilemlp.Node
function Graph:add(a, b)
  if a.value then
    a, b = b, a
  end
  local coefficient, rest = split(a)
  if a.value then
    return self:constant(a.value + b.value)
  elseif b.value == 0 then
    return a
  elseif b.value == coefficient and rest.op == "tanh" then
    -- 1 + tanh(z) = 2 sigmoid(2z), which does not cancel where z is very negative.
    return self:scale(2 * coefficient, self:apply("sigmoid", self:scale(2, rest[1])))
  elseif live_arm(a) and live_arm(a) == live_arm(b) and a[1] == b[1] then
    return self:masked(a, self:add(a[live_arm(a)], b[live_arm(b)]))
  end
  local b_coefficient, b_rest = split(b)
  if rest == b_rest then
    return self:scale(coefficient + b_coefficient, rest)
  end
  return self:node("add", a, b)
end

---@param a tilemlp.Node
---@param b tilemlp.Node
---@return tilemlp.Node
function Graph:sub(a, b)
  return self:add(a, self:scale(-1, b))
end

---@param node tilemlp.Node
---@return tilemlp.Node
function Graph:recip(node)
  if node.op == "add" then
    local coefficient, rest = split(node[1])
    if node[2].value == coefficient and rest.op == "exp" then
      -- 1 / (1 + exp(z)) = sigmoid(-z), whose derivative survives an overflow of exp.
      return self:scale(1 / coefficient, self:apply("sigmoid", self:scale(-1, rest[1])))
    end
  end
  return self:apply("recip", node)
end

--- A function of one operand, or min or max, whose constant comes second.
---@param op string
---@param a tilemlp.Node
---@param b? tilemlp.Node
---@return tilemlp.Node
function Graph:apply(op, a, b)
  local x, y = a.value, b and b.value
  if not b then
    return x and self:constant(operations[op](x)) or self:node(op, a)
  elseif x and y then
    return self:constant(operations[op](x, y))
  elseif a == b then
    return a
  end
  return a.value and self:node(op, b, a) or self:node(op, a, b)
end

return Graph

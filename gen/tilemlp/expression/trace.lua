-- Records what a Lua function does to its arguments, as a graph of the formula as written.
--
-- This runs inside the sandbox, where strings have no methods. A spec holds only empty handles:
-- it can neither read nor forge a node.
local activations = require("tilemlp.expression.activations")
local operations = require("tilemlp.expression.operations")
local text = require("tilemlp.text")

local trace = {}

trace.NO_BRANCHES = "a formula cannot compare or branch; use min, max, clamp or relu"

---@type table<table, tilemlp.Node>
local node_of = setmetatable({}, { __mode = "k" })
local handle_methods = {}

---@param node tilemlp.Node
---@return table
local function handle(node)
  local value = setmetatable({}, handle_methods)
  node_of[value] = node
  return value
end

---@param value any
---@return tilemlp.Node
local function operand(value)
  if node_of[value] then
    return node_of[value]
  elseif type(value) ~= "number" then
    error("expected a number or a formula, got " .. text.describe(value), 0)
  elseif not text.fits_float(value) then
    error("the constant " .. text.number(value) .. " does not fit in fp32", 0)
  end
  return { op = "constant", value = value + 0.0 }
end

--- `op` as a function of `arity` operands. Numbers alone give a number.
---@param op string
---@param arity integer
---@return function
local function lift(op, arity)
  return function(...)
    local given, values = select("#", ...), { ... }
    if given ~= arity then
      error(string.format("%s takes %d argument(s), got %d", op, arity, given), 0)
    end
    local node, numbers = { op = op }, true
    for i = 1, arity do
      numbers = numbers and type(values[i]) == "number"
    end
    if numbers then
      return operations[op](...)
    end
    for i = 1, arity do
      node[i] = operand(values[i])
    end
    return handle(node)
  end
end

for _, op in ipairs({ "add", "sub", "mul", "div", "pow" }) do
  handle_methods["__" .. op] = lift(op, 2)
end

function handle_methods.__unm(a)
  return handle({ op = "neg", operand(a) })
end

function handle_methods.__mod()
  error("a formula has no remainder; its operators are + - * / and ^", 0)
end

function handle_methods.__lt()
  error(trace.NO_BRANCHES, 0)
end

function handle_methods.__index()
  error("a formula has no fields or methods; write sigmoid(x), not x:sigmoid()", 0)
end

handle_methods.__le, handle_methods.__eq = handle_methods.__lt, handle_methods.__lt
handle_methods.__newindex = handle_methods.__index

local primitives = { min = lift("min", 2), max = lift("max", 2) }
local UNARY = { "exp", "log", "sqrt", "abs", "tanh", "erf", "sigmoid", "softplus", "relu" }
for _, op in ipairs(UNARY) do
  primitives[op] = lift(op, 1)
end

local clamp_both_sides = lift("clamp", 3)

function primitives.clamp(x, low, high)
  if low == nil then
    return primitives.min(x, high)
  elseif high == nil then
    return primitives.max(x, low)
  elseif type(low) == "number" and type(high) == "number" and low > high then
    error("clamp(x, low, high) has low above high", 0)
  end
  return clamp_both_sides(x, low, high)
end

--- Everything that a formula may call.
---@type table<string, function>
trace.functions = {}
for name, define in pairs(activations) do
  trace.functions[name] = function(x, extra)
    if extra ~= nil then
      error(name .. " takes one argument", 0)
    elseif type(x) == "number" then
      return define(primitives, x)
    end
    return handle({ op = name, operand(x), body = operand(define(primitives, x)) })
  end
end
for name, primitive in pairs(primitives) do
  trace.functions[name] = primitive
end

--- A layer's whole activation. A function of one argument acts on the gate of a gated layer.
---@param activation function
---@param arity integer
---@param gated boolean
---@return tilemlp.Node
function trace.layer(activation, arity, gated)
  local gate, up = handle({ op = "input", name = "gate" }), handle({ op = "input", name = "up" })
  local result
  if arity == 2 then
    result = activation(gate, up)
  else
    result = activation(gated and gate or up)
  end
  if not node_of[result] then
    error("expected a formula of the arguments as the result, got " .. text.describe(result), 0)
  end
  return node_of[(gated and arity == 1) and result * up or result]
end

return trace

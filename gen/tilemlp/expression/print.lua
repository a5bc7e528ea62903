-- Prints expressions as straight-line code: fp32 C for a target, double C for the self-check, or
-- Lua for a spec. The order of operations is kept exactly.
local text = require("tilemlp.text")

-- A longer operand gets a line of its own, which keeps statements within 100 columns.
local MAX_WIDTH = 60

local SELECT, COMPARE, SUM, PRODUCT, UNARY, POWER, ATOM = 1, 2, 3, 4, 5, 6, 7

---@class tilemlp.Form
---@field pattern string $1, $2 and $3 stand for the operands
---@field binding integer how tightly the result holds together
---@field [integer] integer the least binding that each operand may have without parentheses

---@return tilemlp.Form
local function form(pattern, binding, ...)
  return { pattern = pattern, binding = binding, ... }
end

local COMMON_FORMS = {
  add = form("$1 + $2", SUM, SUM, PRODUCT),
  sub = form("$1 - $2", SUM, SUM, PRODUCT),
  mul = form("$1 * $2", PRODUCT, PRODUCT, UNARY),
  div = form("$1 / $2", PRODUCT, PRODUCT, UNARY),
  neg = form("-$1", UNARY, POWER),
  le = form("$1 <= $2", COMPARE, SUM, SUM),
  ge = form("$1 >= $2", COMPARE, SUM, SUM),
  eq = form("$1 == $2", COMPARE, SUM, SUM),
  select = form("$1 ? $2 : $3", SELECT, COMPARE, SUM, SUM),
}

---@class tilemlp.Dialect
---@field declare string a statement that names a value
---@field literal fun(value: number): string
---@field prefix string of the functions that have no form
---@field forms table<string, tilemlp.Form>
---@field expand? boolean built-in activations are written out
---@field simplified? boolean negative constants in sums and products stand for minus signs
---@field suffix? string keeps a value's name from hiding a function

---@type table<string, tilemlp.Dialect>
local DIALECTS = {
  float = {
    declare = "const float %s = %s;",
    literal = text.c_float,
    prefix = "tm_",
    forms = {
      relu = form("tm_max($1, 0.0F)", ATOM),
      unless_zero = form("$1 == 0.0F ? 0.0F : $2", SELECT, SUM, SUM),
    },
    simplified = true,
  },
  double = {
    declare = "const double %s = %s;",
    literal = text.c_double,
    prefix = "",
    forms = {
      abs = form("fabs($1)", ATOM),
      min = form("fmin($1, $2)", ATOM),
      max = form("fmax($1, $2)", ATOM),
      relu = form("fmax($1, 0.0)", ATOM),
      clamp = form("fmin(fmax($1, $2), $3)", ATOM),
      sigmoid = form("1.0 / (1.0 + exp(-$1))", PRODUCT, POWER),
      softplus = form("fmax($1, 0.0) + log1p(exp(-fabs($1)))", SUM),
    },
    expand = true,
  },
  lua = {
    declare = "local %s = %s",
    literal = text.number,
    prefix = "",
    forms = { pow = form("$1 ^ $2", POWER, ATOM, UNARY) },
    suffix = "_value",
  },
}

local NOUNS = {
  add = "sum",
  sub = "difference",
  mul = "product",
  div = "quotient",
  neg = "negated",
  pow = "power",
  sqrt = "root",
  abs = "magnitude",
  recip = "inverse",
  exp = "exponential",
  log = "logarithm",
  tanh = "tanh_value",
  erf = "erf_value",
  min = "least",
  max = "greatest",
  clamp = "clamped",
  select = "slope",
  unless_zero = "slope",
}

---@param node tilemlp.Node
---@return boolean
local function is_bound(node)
  return node.op == "clamp" or ((node.op == "min" or node.op == "max") and node[2].value ~= nil)
end

--- What a person would call the value of `node`.
---@param node tilemlp.Node
---@param dialect tilemlp.Dialect
---@return string
local function noun(node, dialect)
  local inner = node
  while is_bound(inner) do
    inner = inner[1]
  end
  if inner.op == "input" then
    return "clamped_" .. inner.name
  elseif node.op == "mul" and node[1] == node[2] and node[1].op == "input" then
    return node[1].name .. "_squared"
  end
  return node.name or NOUNS[node.op] or node.op .. (dialect.suffix or "")
end

--- Minus `node`, if that is written without a sign.
---@param node tilemlp.Node
---@return tilemlp.Node?
local function without_sign(node)
  if node.op == "neg" then
    return node[1]
  elseif node.value then
    return node.value < 0 and { op = "constant", value = -node.value } or nil
  end
  local coefficient = node.op == "mul" and node[1].value and without_sign(node[1])
  return coefficient and { op = "mul", coefficient, node[2] } or nil
end

--- Brings back the subtractions and negations that a simplified graph holds as products.
---@param node tilemlp.Node
---@return tilemlp.Node
local function with_minus_signs(node)
  if node.op == "mul" and node[1].value == -1 then
    return { op = "neg", node[2] }
  end
  for i = node.op == "add" and 2 or 0, 1, -1 do
    local subtrahend = without_sign(node[i])
    if subtrahend then
      return { op = "sub", name = node.name, node[3 - i], subtrahend }
    end
  end
  return node
end

--- A copy of the graph under `roots` with exactly the operations to print.
---@param roots tilemlp.Node[]
---@param dialect tilemlp.Dialect
---@return tilemlp.Node[]
local function spell_out(roots, dialect)
  local copies = {}
  local function copy(node)
    if dialect.expand and node.body then
      return copy(node.body)
    elseif not copies[node] then
      local new = { op = node.op, value = node.value, name = node.name }
      for i, operand in ipairs(node) do
        new[i] = copy(operand)
      end
      copies[node] = dialect.simplified and with_minus_signs(new) or new
    end
    return copies[node]
  end
  local result = {}
  for i, root in ipairs(roots) do
    result[i] = copy(root)
  end
  return result
end

---@class tilemlp.Code
---@field statements string[] name the values that are used more than once
---@field results string[] an expression for each root
---@field inputs table<string, boolean> the inputs that are read
---@field operations integer how many in all
---@field special integer how many of them are special functions
---@field constants number[]

local SPECIAL =
  { exp = true, log = true, tanh = true, erf = true, sigmoid = true, softplus = true, recip = true }

--- Fills in the counts of `code`, and returns how often each node is used.
---@param roots tilemlp.Node[]
---@param code tilemlp.Code
---@return table<tilemlp.Node, integer>
local function survey(roots, code)
  local uses = {}
  local function visit(node)
    uses[node] = (uses[node] or 0) + 1
    if node.op == "input" then
      code.inputs[node.name] = true
    elseif node.op == "constant" then
      code.constants[#code.constants + 1] = node.value
    elseif uses[node] == 1 then
      code.operations = code.operations + 1
      code.special = code.special + (SPECIAL[node.op] and 1 or 0)
      for _, operand in ipairs(node) do
        visit(operand)
      end
    end
  end
  for _, root in ipairs(roots) do
    visit(root)
  end
  return uses
end

---@param node tilemlp.Node
---@param dialect tilemlp.Dialect
---@return tilemlp.Form
local function form_of(node, dialect)
  local operands = table.concat({ "$1", "$2", "$3" }, ", ", 1, #node)
  return dialect.forms[node.op]
    or COMMON_FORMS[node.op]
    or form(dialect.prefix .. node.op .. "(" .. operands .. ")", ATOM)
end

---@param roots tilemlp.Node[]
---@param dialect_name "float"|"double"|"lua"
---@return tilemlp.Code
return function(roots, dialect_name)
  local dialect = DIALECTS[dialect_name]
  local code =
    { statements = {}, results = {}, inputs = {}, operations = 0, special = 0, constants = {} }
  roots = spell_out(roots, dialect)
  local uses = survey(roots, code)
  local printed, taken = {}, {}

  local function give_name(node)
    local name = node == roots[1] and "result" or noun(node, dialect)
    taken[name] = (taken[name] or 0) + 1
    name = taken[name] > 1 and name .. "_" .. taken[name] or name
    code.statements[#code.statements + 1] = dialect.declare:format(name, printed[node].source)
    printed[node] = { source = name, binding = ATOM, named = true }
  end

  local function join(node)
    local shape = form_of(node, dialect)
    local source = shape.pattern:gsub("%$(%d)", function(digit)
      local operand, least = printed[node[tonumber(digit)]], shape[tonumber(digit)] or SELECT
      return operand.binding < least and "(" .. operand.source .. ")" or operand.source
    end)
    return { source = source, binding = shape.binding, named = false }
  end

  -- A comparison is no float, so its operands are named in its place.
  local function longest_part(node)
    local longest
    for _, operand in ipairs(node) do
      local part = printed[operand].binding == COMPARE and longest_part(operand) or operand
      local nameable = part[1] and not printed[part].named and printed[part].binding ~= COMPARE
      if nameable and (not longest or #printed[part].source > #printed[longest].source) then
        longest = part
      end
    end
    return longest
  end

  local function visit(node)
    if printed[node] then
      return
    elseif not node[1] then
      local source = node.name and not node.value and node.name or dialect.literal(node.value)
      printed[node] = { source = source, binding = source:sub(1, 1) == "-" and UNARY or ATOM }
      return
    end
    for _, operand in ipairs(node) do
      visit(operand)
    end
    if node.op == "softplus" and dialect.expand and node[1][1] and not printed[node[1]].named then
      give_name(node[1]) -- its form has the operand twice
    end
    printed[node] = join(node)
    while #printed[node].source > MAX_WIDTH and longest_part(node) do
      give_name(longest_part(node))
      if node.op == "select" then
        printed[node[1]] = join(node[1])
      end
      printed[node] = join(node)
    end
    if uses[node] > 1 and printed[node].binding ~= COMPARE then
      give_name(node)
    end
  end

  for i, root in ipairs(roots) do
    visit(root)
    code.results[i] = printed[root].source
  end
  return code
end

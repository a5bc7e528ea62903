-- Evaluates the condition of an `#if`. It knows integers, macros, parentheses, `!`, `%`, the
-- comparisons, `&&` and `||`.

---@param holds boolean
---@return integer
local function truth(holds)
  return holds and 1 or 0
end

-- stylua: ignore
---@type table<string, { binding: integer, apply: fun(a: integer, b: integer): integer }>
local OPERATORS = {
  ["||"] = { binding = 1, apply = function(a, b) return truth(a ~= 0 or b ~= 0) end },
  ["&&"] = { binding = 2, apply = function(a, b) return truth(a ~= 0 and b ~= 0) end },
  ["=="] = { binding = 3, apply = function(a, b) return truth(a == b) end },
  ["!="] = { binding = 3, apply = function(a, b) return truth(a ~= b) end },
  ["<"] = { binding = 4, apply = function(a, b) return truth(a < b) end },
  [">"] = { binding = 4, apply = function(a, b) return truth(a > b) end },
  ["<="] = { binding = 4, apply = function(a, b) return truth(a <= b) end },
  [">="] = { binding = 4, apply = function(a, b) return truth(a >= b) end },
  ["%"] = { binding = 5, apply = function(a, b) return a % b end },
}
local NOT_BINDING = 6

---@param condition string
---@param macros table<string, integer>
---@param fail fun(message: string) raises an error
---@return boolean
return function(condition, macros, fail)
  local rest = condition:gsub("/%*.-%*/", "")

  ---@return string
  local function peek()
    return rest:match("^%s*([%w_]+)")
      or rest:match("^%s*([|&=!<>][|&=])")
      or rest:match("^%s*(%S?)")
  end
  ---@return string
  local function take()
    local token = peek()
    rest = rest:gsub("^%s+", ""):sub(#token + 1)
    return token
  end

  --- Reads on for as long as operators bind more tightly than `binding`.
  ---@param binding integer
  ---@return integer
  local function read(binding)
    local token = take()
    local value = macros[token] or tonumber(token:match("^%d+$") or "") --[[@as integer]]
    if token == "!" then
      value = truth(read(NOT_BINDING) == 0)
    elseif token == "(" then
      value = read(0)
      if take() ~= ")" then
        fail("a parenthesis is not closed")
      end
    elseif not value then
      fail('the spec gives no integer for "' .. token .. '"')
    end
    while OPERATORS[peek()] and OPERATORS[peek()].binding > binding do
      local operator = OPERATORS[take()]
      value = operator.apply(value, read(operator.binding))
    end
    return value
  end

  local value = read(0)
  if peek() ~= "" then
    fail('cannot evaluate "' .. peek() .. '"')
  end
  return value ~= 0
end

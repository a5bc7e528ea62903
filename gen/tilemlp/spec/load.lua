-- From a spec's text or table, with overrides, to a checked spec or a report of its mistakes.
local check = require("tilemlp.spec.check")
local sandbox = require("tilemlp.spec.sandbox")
local schema = require("tilemlp.spec.schema")
local text = require("tilemlp.text")

local MAX_REPORTED = 50

---@param original any
---@return table
local function shallow_copy(original)
  local copy = {}
  for key, value in pairs(type(original) == "table" and original or {}) do
    copy[key] = value
  end
  return copy
end

--- A word or a number, unless it starts like a Lua table, string or function.
---@param source string
---@param problems tilemlp.Problem[]
---@return any
local function read_value(source, problems)
  if source:find("^[{\"']") or source:find("^function%s*%(") then
    return (sandbox.evaluate("return " .. source, problems))
  end
  return source:find("^[-+.%d][-+.%deE]*$") and tonumber(source) or source
end

--- Applies KEY=VALUE to `given`, and returns KEY.
---@param given table
---@param setting string
---@param problems tilemlp.Problem[]
---@return string?
local function override(given, setting, problems)
  local path, source = setting:match("^%s*([%w_.-]+)%s*=%s*(.*)$")
  if not path then
    problems[#problems + 1] = { message = "expected KEY=VALUE, got " .. text.describe(setting) }
    return nil
  end
  local value = read_value(source, problems)
  local name, field = path:match("^([^.]+)%.(.+)$")
  if value == nil then
    return nil
  elseif not name then
    given[path] = value
    return path
  elseif field:find(".", 1, true) then
    local advice = "give the whole table, as in '%s.%s={ %s = ... }'"
    local message = advice:format(name, field:match("^([^.]*)%.(.*)$"))
    problems[#problems + 1] = { key = path, message = message }
    return nil
  end
  local fields = shallow_copy(given[name])
  for _, key in ipairs(schema.keys) do
    if key.name == name and key.exclusive then
      fields = {}
    end
  end
  fields[field] = value
  given[name] = fields
  return name
end

--- The line on which `source` sets the last part of `key`, where only one line does.
---@param source string
---@param key string
---@return integer?
local function line_of(source, key)
  local name, found, number = key:match("[%a_][%w_]*$"), nil, 0
  for line in (name and text.normalize(source) .. "\n" or ""):gmatch("([^\n]*)\n") do
    number = number + 1
    if line:gsub("%-%-.*", ""):find("%f[%w_]" .. name .. "%s*=") then
      if found then
        return nil
      end
      found = number
    end
  end
  return found
end

---@param problems tilemlp.Problem[]
---@param source string
---@param origin string
---@param overridden table<string, boolean>
---@return string
local function report(problems, source, origin, overridden)
  local lines = {}
  for i = 1, math.min(#problems, MAX_REPORTED) do
    local problem = problems[i]
    local key = problem.key
    local place = problem.origin or (key and overridden[key:match("^[^.]*")] and "--set")
    if not place then
      local line = problem.line or (key and line_of(source, key))
      place = line and origin .. ":" .. line or origin
    end
    local message = problem.message or sandbox.describe_unknown(problem.unknown_name)
    lines[i] = place .. ": " .. (key and key .. ": " or "") .. message
  end
  return table.concat(lines, "\n")
end

---@class tilemlp.LoadOptions
---@field origin? string what messages call the source
---@field set? string[] overrides, as KEY=VALUE

---@param source string|table
---@param options? tilemlp.LoadOptions
---@return tilemlp.Spec? spec
---@return string? mistakes one a line
return function(source, options)
  options = options or {}
  local problems, overridden, given, finished = {}, {}, source, true
  if type(source) == "string" then
    given, finished = sandbox.evaluate(source, problems)
  end
  local spec
  if type(given) == "table" then
    given = shallow_copy(given)
    for _, setting in ipairs(options.set or {}) do
      local before = #problems
      overridden[override(given, setting, problems) or ""] = true
      for i = before + 1, #problems do
        problems[i].origin = "--set"
      end
    end
    local before = #problems
    spec = check(given, problems)
    for i = before + 1, #problems do
      -- Only tracing the activation finds unknown names this late.
      problems[i].key = problems[i].key or "activation"
    end
  elseif finished then
    local message = "expected `return { name = ..., hidden = ..., ... }`, but it returns "
    problems[#problems + 1] = { message = message .. text.describe(given) }
  end
  if #problems == 0 then
    return spec
  end
  local searchable = spec and type(source) == "string" and source or ""
  return nil, report(problems, searchable, options.origin or "spec", overridden)
end

-- From a table as a user wrote it to a checked spec, finding every mistake in one pass.
local epilogue = require("tilemlp.expression.epilogue")
local print_code = require("tilemlp.expression.print")
local sandbox = require("tilemlp.spec.sandbox")
local schema = require("tilemlp.spec.schema")
local text = require("tilemlp.text")
local trace = require("tilemlp.expression.trace")
local values = require("tilemlp.spec.values")

local MAX_OPERATIONS = 128
local MAX_UNKNOWN_KEYS = 20

---@alias tilemlp.Fail fun(key: string, message: string, line?: integer)

---@param keys tilemlp.Key[]
---@return string[]
local function names_of(keys)
  local names = {}
  for i, key in ipairs(keys) do
    names[i] = key.name
  end
  return names
end

--- The key that `name` was probably meant to be.
---@param name string
---@param keys tilemlp.Key[]
---@return string?
local function meant_key(name, keys)
  for _, key in ipairs(keys) do
    for _, other in ipairs(key.mistaken or {}) do
      if name == other then
        return key.name
      end
    end
    for _, field in ipairs(key.fields or {}) do
      if name == field.name and key.exclusive then
        return key.name .. "." .. name
      end
    end
  end
  return text.nearest(name, names_of(keys))
end

---@param given table
---@param keys tilemlp.Key[]
---@param prefix string
---@param fail tilemlp.Fail
---@param hint? string
local function refuse_unknown(given, keys, prefix, fail, hint)
  local unknown = {}
  for name in pairs(given) do
    unknown[type(name) == "string" and name or "[" .. text.describe(name) .. "]"] = true
  end
  for _, key in ipairs(keys) do
    unknown[key.name] = nil
  end
  for i, name in ipairs(text.sorted_keys(unknown)) do
    if i > MAX_UNKNOWN_KEYS then
      return fail(prefix .. "...", "more unknown keys follow")
    end
    local meant = meant_key(name, keys)
    local expected = "; expected " .. text.list(names_of(keys), "or")
    local advice = meant and text.suggest(meant) or expected .. (hint and ". " .. hint or "")
    fail(prefix .. text.printable(name), "unknown key" .. advice)
  end
end

---@param given table
---@param keys tilemlp.Key[]
---@param prefix string
---@param fail tilemlp.Fail
---@param hint? string
---@return table
local function read_table(given, keys, prefix, fail, hint)
  refuse_unknown(given, keys, prefix, fail, hint)
  local result = {}
  for _, key in ipairs(keys) do
    local path, value, problem = prefix .. key.name, rawget(given, key.name), nil
    if value == nil then
      value = key.default
    end
    if value == nil then
      problem = key.required and "missing; expected " .. key.required
    elseif key.fields and type(value) == "table" then
      result[key.name] = read_table(value, key.fields, path .. ".", fail, key.hint)
      if key.exclusive and (next(value) == nil or next(value, (next(value))) ~= nil) then
        problem = "expected exactly one of " .. text.list(names_of(key.fields), "or")
      end
    else
      result[key.name], problem = key.read(value)
    end
    if problem then
      fail(path, problem)
    end
  end
  return result
end

--- Why kernels could not run `spec.formula`, if they could not.
---@param spec tilemlp.Spec
---@return string?
local function formula_problem(spec)
  if print_code({ spec.formula }, "lua").operations > MAX_OPERATIONS then
    return "the formula has more than " .. MAX_OPERATIONS .. " operations"
  end
  local code = epilogue(spec.formula, spec.output_scale or 1, (spec.ties or {}).gate ~= nil)
  for _, constant in ipairs(code.backward.constants) do
    if not text.fits_float(constant) then
      return "the formula needs the constant " .. text.number(constant) .. ", which is not in fp32"
    end
  end
end

--- Traces the activation into `spec.formula`, leaving its name in `spec.activation`.
---@param spec table
---@param problems tilemlp.Problem[]
---@param fail tilemlp.Fail
local function trace_activation(spec, problems, fail)
  local activation, arity = trace.functions[spec.activation], 1
  if not activation then
    activation = spec.activation --[[@as function]]
    arity = math.max(debug.getinfo(activation, "u").nparams, 1)
    spec.activation = "custom"
  end
  if arity > 2 then
    return fail("activation", "expected function(gate, up) or function(x), got more arguments")
  elseif arity == 2 and spec.gated == false then
    return fail("activation", "function(gate, up) needs a gate, but gated is false")
  end
  local unknown_names = #problems
  local formula, problem = sandbox.call(function()
    return trace.layer(activation, arity, spec.gated ~= false)
  end)
  if #problems > unknown_names then
    return
  elseif problem then
    return fail("activation", problem.message, problem.line)
  end
  spec.formula = formula
  local message = formula_problem(spec)
  if message then
    fail("activation", message)
  end
end

--- The result is a spec only if nothing was added to `problems`.
---@param given table
---@param problems tilemlp.Problem[]
---@return tilemlp.Spec
return function(given, problems)
  local function fail(key, message, line)
    problems[#problems + 1] = { key = key, message = message, line = line }
  end
  local spec = read_table(given, schema.keys, "", fail)
  for _, rule in ipairs(schema.rules) do
    rule(spec, fail)
  end
  if spec.gated == false and schema.GATED_ACTIVATIONS[values.fold(given.activation)] then
    local advice = ' is gated, but gated is false; write "' .. spec.activation .. '" for no gate'
    fail("activation", text.describe(given.activation) .. advice)
  elseif spec.activation then
    trace_activation(spec, problems, fail)
  end
  return spec
end

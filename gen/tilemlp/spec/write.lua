-- Prints a checked spec as Lua that loads as the same spec.
local print_code = require("tilemlp.expression.print")
local schema = require("tilemlp.spec.schema")
local text = require("tilemlp.text")

---@param spec tilemlp.Spec
---@return string
local function write_function(spec)
  local code = print_code({ spec.formula }, "lua")
  local lines = { spec.gated and "function(gate, up)" or "function(up)" }
  for _, statement in ipairs(code.statements) do
    lines[#lines + 1] = "  " .. statement
  end
  lines[#lines + 1] = "  return " .. code.results[1]
  lines[#lines + 1] = "end"
  return table.concat(lines, "\n  ")
end

--- Checked strings hold only letters, digits and underscores, so they need no escapes.
---@param value any
---@param key tilemlp.Key
---@return string
local function write_value(value, key)
  value = key.show and key.show(value) or value
  if type(value) ~= "table" then
    return text.describe(value)
  end
  local fields = {}
  for i, item in ipairs(value) do
    fields[i] = text.describe(item)
  end
  for _, field in ipairs(key.fields or {}) do
    if value[field.name] ~= nil then
      fields[#fields + 1] = field.name .. " = " .. write_value(value[field.name], field)
    end
  end
  return #fields == 0 and "{}" or "{ " .. table.concat(fields, ", ") .. " }"
end

---@param spec tilemlp.Spec
---@param only? table<string, any> the keys to print; all of them by default
---@return string
return function(spec, only)
  local lines = { "return {" }
  for _, key in ipairs(schema.keys) do
    local value = spec[key.name]
    if value ~= nil and (not only or only[key.name] ~= nil) then
      local custom = key.name == "activation" and value == "custom"
      local source = custom and write_function(spec) or write_value(value, key)
      lines[#lines + 1] = "  " .. key.name .. " = " .. source .. ","
    end
  end
  return table.concat(lines, "\n") .. "\n}\n"
end

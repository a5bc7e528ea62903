-- A strict template renderer. `@{name}` is replaced by a string, or by a list of lines that each
-- get the hole's indentation. Lines between `@{if name}` (or `@{if not name}`) and `@{end}` are
-- kept or dropped. There is no other logic, and a hole without a value is an error.

---@alias tilemlp.Holes table<string, string|boolean|string[]>

---@param template string
---@param holes tilemlp.Holes
---@param origin string the template's path, for errors
---@return string
return function(template, holes, origin)
  local output, keeping, number = {}, { true }, 0
  local function fail(message)
    error(("%s:%d: %s"):format(origin, number, message), 0)
  end
  ---@return any
  local function lookup(name, ...)
    for _, kind in ipairs({ ... }) do
      if type(holes[name]) == kind then
        return holes[name]
      end
    end
    fail("no " .. (...) .. " for the hole @{" .. name .. "}")
  end

  for line in template:gsub("[^\n]$", "%0\n"):gmatch("([^\n]*)\n") do
    number = number + 1
    local indent, alone = line:match("^(%s*)@{([^}]*)}$")
    local condition = alone and alone:match("^if (.*)")
    if condition then
      local negated = condition:match("^not (.*)")
      local holds = lookup(negated or condition, "boolean") == not negated
      keeping[#keeping + 1] = keeping[#keeping] and holds
    elseif alone == "end" then
      if #keeping == 1 then
        fail("@{end} without @{if}")
      end
      keeping[#keeping] = nil
    elseif keeping[#keeping] and type(holes[alone]) == "table" then
      for _, item in ipairs(lookup(alone, "table")) do
        output[#output + 1] = item == "" and "" or indent .. item
      end
    elseif keeping[#keeping] then
      output[#output + 1] = line:gsub("@{([^}]*)}?", function(name)
        return lookup(name, "string")
      end)
    end
  end
  if #keeping > 1 then
    fail("@{if} without @{end}")
  end
  return table.concat(output, "\n") .. "\n"
end

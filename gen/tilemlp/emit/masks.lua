-- Sets of results as C. A set of several is named after the first buffer that they all need.
local c = require("tilemlp.emit.c")
local needs = require("tilemlp.model.needs")
local text = require("tilemlp.text")

---@class tilemlp.Masks
---@field names table<string, string> by a set's key
---@field definitions string[] the lines of their enum
local Masks = {}
Masks.__index = Masks

---@param result string
---@return string
function Masks.result(result)
  return "TILEMLP_" .. result:upper()
end

---@param set tilemlp.Needs
---@return string[]
local function bits(set)
  local list = {}
  for i, result in ipairs(text.sorted_keys(set)) do
    list[i] = "FOR(" .. result:upper() .. ")"
  end
  return list
end

---@param model tilemlp.Program
---@return tilemlp.Masks
function Masks.new(model)
  local masks = setmetatable({ names = {}, definitions = {} }, Masks)
  for _, operation in ipairs(model.backward) do
    local key, words = needs.key(operation.needs), bits(operation.needs)
    if #words > 1 and not masks.names[key] then
      masks.names[key] = "NEEDS_" .. operation.outputs[1]:upper()
      for i = 1, #words do
        words[i] = words[i] .. (i < #words and " |" or ",")
      end
      local head = masks.names[key] .. " = "
      c.append(masks.definitions, text.fill(words, head, (" "):rep(#head), c.COLUMNS - 2))
    end
  end
  return masks
end

---@param set tilemlp.Needs
---@return string
function Masks:of(set)
  local rest, parts = needs.union(set), {}
  rest.fused_y, rest.library_y = nil, nil
  if set.fused_y and set.library_y then
    parts[1] = "FOR_Y"
  elseif set.fused_y or set.library_y then
    parts = bits(needs.of(set.fused_y and "fused_y" or "library_y"))
  end
  local name = self.names[needs.key(rest)]
  c.append(parts, name and { name } or bits(rest))
  return parts[1] and table.concat(parts, " | ") or "0"
end

return Masks

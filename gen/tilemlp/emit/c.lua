-- Printing C that stays within the margin.
local text = require("tilemlp.text")

local c = { COLUMNS = 100 }

---@param lines string[]
---@param more string[]
---@param indent? string
---@return string[] lines
function c.append(lines, more, indent)
  for _, line in ipairs(more) do
    lines[#lines + 1] = line == "" and "" or (indent or "") .. line
  end
  return lines
end

---@param sentence string
---@param width integer
---@return string[]
function c.comment(sentence, width)
  local words = {}
  for word in (sentence .. " */"):gmatch("%S+") do
    words[#words + 1] = word
  end
  return text.fill(words, "/* ", " * ", width)
end

--- `items` with commas between them, after `open` and before `close`, filled into lines.
---@param open string
---@param items string[]
---@param close string
---@param width integer
---@return string[]
function c.hanging(open, items, close, width)
  local words = {}
  for i, item in ipairs(items) do
    -- A conditional may be broken between its parts.
    local parts = (item .. (i < #items and "," or close)):gsub(" ([?:]) ", "\n%1 ")
    local is_long = #parts + #open > width
    for part in (is_long and parts or parts:gsub("\n", " ")):gmatch("[^\n]+") do
      words[#words + 1] = part
    end
  end
  return text.fill(words, open, (" "):rep(#open > 8 and 4 or #open), width)
end

--- Likewise, but if they take several lines, the first has only `open`.
---@param open string
---@param items string[]
---@param close string
---@param width integer
---@return string[]
function c.list(open, items, close, width)
  local line = open .. table.concat(items, ", ") .. close
  if #line <= width then
    return { line }
  end
  return c.append({ open }, c.hanging("    ", items, close, width))
end

--- A struct's initialiser, filled into as few lines as will hold it.
---@param open string up to its brace
---@param fields { [1]: string, [2]: string|string[] }[]
---@param close string after its brace
---@param width integer
---@return string[]
function c.initialiser(open, fields, close, width)
  local items = {}
  for _, field in ipairs(fields) do
    local name, value = "." .. field[1] .. " = ", field[2]
    local whole = name
      .. (type(value) == "table" and "{" .. table.concat(value, ", ") .. "}" or value)
    if type(value) == "table" and #whole + 7 > width then
      for i, item in ipairs(value) do
        items[#items + 1] = (i == 1 and name .. "{" or "") .. item .. (i == #value and "}" or "")
      end
    else
      items[#items + 1] = whole
    end
  end
  return c.list(open .. "{", items, "}" .. close, width)
end

--- Adds the identifiers that `lines` use to a set, leaving out comments and fields' names.
---@param lines string[]
---@param names? table<string, true>
---@return table<string, true>
function c.identifiers(lines, names)
  names = names or {}
  local code = table.concat(lines, "\n"):gsub("/%*.-%*/", ""):gsub("%->", "."):gsub("%.[%w_]+", "")
  for name in code:gmatch("[%a_][%w_]*") do
    names[name] = true
  end
  return names
end

return c

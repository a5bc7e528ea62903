-- Readers for the kinds of value in a spec. Each gives the one spelling that the compiler uses, or
-- nil and what is wrong.
local text = require("tilemlp.text")

local values = {}

---@alias tilemlp.Reader fun(value: any): any, string?

---@param what string
---@param value any
---@param advice? string
---@return nil
---@return string
function values.expected(what, value, advice)
  return nil, "expected " .. what .. ", got " .. text.describe(value) .. (advice or "")
end

--- Case, spaces, hyphens and underscores do not tell words apart.
---@param value any
---@return string?
function values.fold(value)
  return type(value) == "string" and (value:lower():gsub("[%s_-]", "")) or nil
end

---@param words string[]
---@param aliases? table<string, string> other spellings, each with its word
---@param others? string what else the key takes
---@return tilemlp.Reader
function values.choice(words, aliases, others)
  local meanings = {}
  for _, word in ipairs(words) do
    meanings[values.fold(word)] = word
  end
  for alias, word in pairs(aliases or {}) do
    meanings[values.fold(alias)] = word
  end
  return function(value)
    local word = meanings[values.fold(value)]
    if word then
      return word
    end
    local near = text.nearest(value, words)
      or meanings[text.nearest(values.fold(value), text.sorted_keys(meanings))]
    return values.expected(text.list(words, "or", '"') .. (others or ""), value, text.suggest(near))
  end
end

local TRUTHS = { [true] = true, [false] = false, ["true"] = true, ["false"] = false }

---@type tilemlp.Reader
function values.boolean(value)
  local truth = TRUTHS[values.fold(value) or value]
  if truth == nil then
    return values.expected("true or false", value)
  end
  return truth
end

---@param most number
---@return tilemlp.Reader
function values.count(most)
  return function(value)
    local number = type(value) == "string" and tonumber(value:match("^%s*%d+%s*$") or "") or value
    if type(number) == "number" and number >= 1 and number <= most and number % 1 == 0 then
      return math.floor(number)
    end
    return values.expected("a whole number from 1 to " .. text.number(most), value)
  end
end

local MAX_BYTES = 2 ^ 50
local UNITS = { [""] = 1, b = 1, byte = 1, bytes = 1 }
for power, prefix in ipairs({ "k", "m", "g", "t" }) do
  UNITS[prefix .. "b"] = 1000 ^ power
  UNITS[prefix .. "ib"], UNITS[prefix .. "i"] = 1024 ^ power, 1024 ^ power
end

---@param value any
---@param others? string what else the key takes
---@return integer?
---@return string?
function values.bytes(value, others)
  local bytes = value
  if type(value) == "string" and #value <= 40 then
    local amount, unit = value:match("^%s*([%d.,]+)%s*(%a*)%s*$")
    if amount and amount:find(",") then
      return nil, text.describe(value) .. " is ambiguous: write no comma, and a point for decimals"
    elseif amount and unit:find("^[kKmMgGtT]$") then
      local size = amount .. unit:upper()
      local advice = '%s is ambiguous: write "%siB" (powers of 1024) or "%sB" (powers of 1000)'
      return nil, advice:format(text.describe(value), size, size)
    elseif amount and tonumber(amount) and UNITS[unit:lower()] then
      local exact = tonumber(amount) * (UNITS[unit:lower()] + 0.0)
      bytes = unit == "" and exact or math.floor(exact + 0.5)
    end
  end
  if type(bytes) == "number" and bytes >= 1 and bytes <= MAX_BYTES and bytes % 1 == 0 then
    return math.floor(bytes)
  end
  local what = 'a size such as "512 MB" or "1.5GiB", from 1 byte to 1024 TiB'
  return values.expected(what .. (others or ""), value)
end

--- Bytes in the largest unit that holds them exactly.
---@param bytes integer
---@return string|integer
function values.show_bytes(bytes)
  for _, unit in ipairs({ "TiB", "TB", "GiB", "GB", "MiB", "MB", "KiB" }) do
    if bytes % UNITS[unit:lower()] == 0 then
      return text.number(bytes / UNITS[unit:lower()]) .. unit
    end
  end
  return bytes
end

return values

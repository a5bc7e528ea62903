-- Text that comes out the same on LuaJIT and Lua 5.4, and that is safe to show.
local text = {}

---@param map table<string, any>
---@return string[]
function text.sorted_keys(map)
  local keys = {}
  for key in pairs(map) do
    keys[#keys + 1] = key
  end
  table.sort(keys)
  return keys
end

--- The shortest decimal that reads back as `value`; whole numbers have no fraction.
---@param value number
---@return string
function text.number(value)
  if value ~= value then
    return "NaN"
  elseif value == math.floor(value) and math.abs(value) < 2 ^ 53 then
    return string.format("%.0f", value + 0.0)
  end
  for digits = 15, 16 do
    local decimal = string.format("%." .. digits .. "g", value)
    if tonumber(decimal) == value then
      return decimal
    end
  end
  return string.format("%.17g", value)
end

--- Makes a decimal a floating literal of C.
---@param decimal string
---@return string
local function with_point(decimal)
  return decimal:find("[.e]") and decimal or decimal .. ".0"
end

---@param value number
---@return string
function text.c_double(value)
  return with_point(text.number(value))
end

---@param value number
---@return string
function text.c_float(value)
  -- The nudge avoids exact ties, which LuaJIT and the C library round differently.
  return with_point(string.format("%.9g", value * (1 + 2 ^ -50))) .. "F"
end

--- Whether `value` is zero or a normal fp32 number.
---@param value number
---@return boolean
function text.fits_float(value)
  return value == 0 or (math.abs(value) >= 1.2e-38 and math.abs(value) <= 3.4e38)
end

--- Outside text as a message may show it: short, and with nothing that a terminal would obey.
---@param value string
---@param limit? integer
---@return string
function text.printable(value, limit)
  limit = limit or 60
  local shown = string.gsub(string.sub(value, 1, limit), "[^\32-\126]", function(byte)
    return string.format("\\x%02X", string.byte(byte))
  end)
  return #value > limit and shown .. "..." or shown
end

--- Names a value of any type in a message.
---@param value any
---@return string
function text.describe(value)
  local kind = type(value)
  if kind == "string" then
    return '"' .. text.printable(value) .. '"'
  elseif kind == "number" then
    return text.number(value)
  elseif kind == "boolean" then
    return tostring(value)
  end
  return kind == "nil" and "nothing" or "a " .. kind
end

--- "a, b or c".
---@param words string[]
---@param conjunction string
---@param quote? string put on both sides of each word
---@return string
function text.list(words, conjunction, quote)
  quote = quote or ""
  local last = quote .. words[#words] .. quote
  if #words == 1 then
    return last
  end
  local others = quote .. table.concat(words, quote .. ", " .. quote, 1, #words - 1) .. quote
  return others .. " " .. conjunction .. " " .. last
end

--- Insertions, deletions, replacements and swaps of neighbours that turn `a` into `b`.
---@param a string
---@param b string
---@return integer
local function edit_distance(a, b)
  local rows = {}
  for i = 0, #a do
    rows[i] = { [0] = i }
    for j = 1, #b do
      local best = j
      if i > 0 then
        local change = a:byte(i) == b:byte(j) and 0 or 1
        best = math.min(rows[i - 1][j] + 1, rows[i][j - 1] + 1, rows[i - 1][j - 1] + change)
      end
      if i > 1 and j > 1 and a:byte(i) == b:byte(j - 1) and a:byte(i - 1) == b:byte(j) then
        best = math.min(best, rows[i - 2][j - 2] + 1)
      end
      rows[i][j] = best
    end
  end
  return rows[#a][#b]
end

--- The candidate that `word` is likely a misspelling of.
---@param word any
---@param candidates string[]
---@return string?
function text.nearest(word, candidates)
  if type(word) ~= "string" or #word > 40 then
    return nil
  end
  local nearest, least = nil, math.floor(#word / 4) + 2
  for _, candidate in ipairs(candidates) do
    local distance = edit_distance(word:lower(), candidate)
    if distance < least then
      nearest, least = candidate, distance
    end
  end
  return nearest
end

--- The tail of a message that proposes `word`, if there is one.
---@param word string?
---@return string
function text.suggest(word)
  return word and '; did you mean "' .. word .. '"?' or ""
end

--- Packs `words` into lines of at most `width` columns.
---@param words string[]
---@param first string starts the first line
---@param rest string starts the others
---@param width integer
---@return string[]
function text.fill(words, first, rest, width)
  local lines = { first .. words[1] }
  for i = 2, #words do
    if #lines[#lines] + 1 + #words[i] <= width then
      lines[#lines] = lines[#lines] .. " " .. words[i]
    else
      lines[#lines + 1] = rest .. words[i]
    end
  end
  return lines
end

--- Sixteen hexadecimal digits that tell texts apart; no defence against forgery. Every
--- intermediate stays below 2^53, so doubles and integers agree.
---@param value string
---@return string
function text.hash(value)
  local high, low, byte = 1, 1, string.byte
  for i = 1, #value do
    local code = byte(value, i)
    high = (high * 1000003 + code) % 2147483647
    low = (low * 2796203 + code) % 2147483629
  end
  return string.format("%08x%08x", high, low)
end

--- What an editor saved, as plain text: no byte-order mark, "\n" line ends, and UTF-16 (which
--- Windows shells write) narrowed. Only ASCII has meaning in our inputs, so the rest may be lost.
---@param value string
---@return string
function text.normalize(value)
  local mark = value:sub(1, 2)
  if mark == "\255\254" or mark == "\254\255" then
    value = value:sub(3):gsub("(.)(.)", function(low, high)
      if mark == "\254\255" then
        low, high = high, low
      end
      return high == "\0" and low or "?"
    end)
  end
  return (value:gsub("^\239\187\191", ""):gsub("\r\n?", "\n"))
end

return text

-- The last stage, for the planner: prints a program's sizes and costs as tilemlp_layer.h's tables.
local Masks = require("tilemlp.emit.masks")
local c = require("tilemlp.emit.c")
local formats = require("tilemlp.model.formats")
local windows = require("tilemlp.emit.windows")

local WIDTH = c.COLUMNS - 4

-- The fused kernels and the CPU's loops move 16 bytes at a time, so a buffer's rows are padded.
local VECTOR_BYTES = 16
local ROW_ALIGNMENT = 8

local AXES = {
  call = { tokens = "ALL_TOKENS", units = "ALL_UNITS" },
  tile = { tokens = "TILE", units = "ALL_UNITS" },
  block = { tokens = "TILE", units = "BLOCK" },
}

---@param program tilemlp.Program
---@param name string an axis
---@param lifetime string
---@param times? integer
---@param padded? boolean
---@return string
local function extent(program, name, lifetime, times, padded)
  local axis = program.axes[name]
  times = (times or 1) * (axis.times or axis.length or axis.per_token or 1)
  if axis.per_token then
    return ("PADDED(ALL_TOKENS, %d, %d)"):format(times, VECTOR_BYTES)
  elseif not axis.follows then
    return ("FIXED(%d)"):format(times)
  end
  local alignment = padded and (axis.follows == "units" and ROW_ALIGNMENT or program.alignment) or 1
  local along = AXES[lifetime][axis.follows]
  if alignment > 1 then
    return ("PADDED(%s, %d, %d)"):format(along, times, alignment)
  end
  return (along .. "("):gsub("^ALL_(%u+)%(", "ALL(%1, ") .. ("%d)"):format(times)
end

--- For each table, its entries: their items, and the name of their index or a comment.
---@type table<string, fun(program: tilemlp.Program, masks: tilemlp.Masks): table[]>
local entries = {}

function entries.parameters(program)
  local list, uses = {}, {}
  for _, product in ipairs(program.forward) do
    for _, term in ipairs(product.kind == "product" and product.terms or {}) do
      local param = program:buffer(term[2]).param
      if param then
        uses[param] = uses[param] or {}
        uses[param][program:spans(product.outputs[1], "units") and "expands" or "contracts"] = true
      end
    end
  end
  for _, buffer in ipairs(program.buffers) do
    if
      buffer.tensor == "weights"
      and buffer.packing ~= "second_half"
      and buffer.packing ~= "odd_rows"
    then
      local function whole(axis, copies)
        local doubled = buffer.packing and program.axes[axis].follows
        return extent(program, axis, "call", (copies or 1) * (doubled and 2 or 1))
      end
      local entry = { ".index = " .. Masks.result(buffer.param) }
      entry[2] = ".rows = " .. whole(buffer.rows, buffer.stacked)
      entry[3] = ".cols = " .. whole(buffer.cols)
      entry[#entry + 1] = buffer.packing == "first_half" and ".stacked = true" or nil
      for _, use in ipairs({ "expands", "contracts" }) do
        entry[#entry + 1] = (uses[buffer.param] or {})[use] and "." .. use .. " = true" or nil
      end
      list[#list + 1] = entry
    end
  end
  return list
end

---@param program tilemlp.Program
---@param buffer tilemlp.Buffer
---@param list "buffer"|"saved"
---@param lifetime string
---@return table
local function buffer_entry(program, buffer, list, lifetime)
  local times = buffer.abreast or 1
  local cols = extent(program, buffer.cols, lifetime, times, true)
  local fixed = buffer.padded and program.axes[buffer.cols].length
  return {
    index = windows.index(list, buffer.name),
    ".rows = " .. extent(program, buffer.rows, lifetime, 1, true),
    ".cols = "
      .. (fixed and ("FIXED(%d)"):format(times * (fixed + -fixed % ROW_ALIGNMENT)) or cols),
    (".element_bytes = %d"):format(formats.bytes(program, buffer)),
  }
end

function entries.buffers(program, masks)
  local list = {}
  for i, storage in ipairs(program.storage) do
    local buffer, again = storage.buffer, storage.recompute_needs
    list[i] = buffer_entry(program, buffer, "buffer", buffer.lifetime)
    list[i][4] = ".needs = " .. (buffer.always and "TILEMLP_ALWAYS" or masks:of(storage.needs))
    list[i][5] = next(again) and ".recompute_needs = " .. masks:of(again) or nil
    list[i][#list[i] + 1] = buffer.is_carry and ".is_carry = true" or nil
  end
  return list
end

function entries.saved(program)
  local list = {}
  for _, buffer in ipairs(program.buffers) do
    list[#list + 1] = buffer.kept and buffer_entry(program, buffer, "saved", "call") or nil
  end
  return list
end

function entries.gradients(program)
  local list = {}
  for _, buffer in ipairs(program.buffers) do
    if buffer.result and buffer.result ~= "y" and not buffer.self_summed then
      local writer = assert(program:writer("backward", buffer.name))
      local everywhere = writer.kind == "thin" and not program:spans(buffer.name, "units")
      list[#list + 1] = {
        index = windows.index("sum", buffer.name),
        ".result = " .. Masks.result(buffer.result),
        ".rows = " .. extent(program, buffer.rows, "block"),
        ".cols = " .. extent(program, buffer.cols, "block"),
        writer.kind ~= "product" and ".small = true" or nil,
        everywhere and ".every_block = true" or nil,
      }
    end
  end
  return list
end

---@param program tilemlp.Program
---@param masks tilemlp.Masks
---@param path string
---@return table[]
local function work_entries(program, masks, path)
  local list = {}
  for i, work in ipairs(program.work[path] or {}) do
    local entry = { ("%d"):format(work.launch), masks:of(work.needs) }
    for _, name in ipairs({ "m", "n", work.k and "k" }) do
      local length = extent(program, work[name].axis, "block", work[name].times, not work.k)
      entry[#entry + 1] = length
    end
    entry[#entry + 1] = (".element_bytes = %d"):format(work.element_bytes)
    entry[#entry + 1] = work.rows and ".rows = TILEMLP_" .. work.rows:upper()
    entry[#entry + 1] = work.overlaps and ".overlaps = true" or nil
    list[i], entry.comment = entry, work.text
  end
  return list
end

function entries.fused_work(program, masks)
  return work_entries(program, masks, "fused")
end

function entries.library_work(program, masks)
  return work_entries(program, masks, "library")
end

local TABLES = {
  { "parameters", "tilemlp_parameter", "The caller's tensors.", of_model = true },
  { "buffers", "tilemlp_buffer", "The workspace." },
  { "saved", "tilemlp_buffer", "What forward may keep for backward." },
  { "gradients", "tilemlp_gradient", "Backward's sums." },
  {
    "fused_work",
    "tilemlp_work",
    "A tile's work on the fused path: each one's launch, its needs, and its m, n and k.",
  },
  {
    "library_work",
    "tilemlp_work",
    "A tile's work on the library path: each one's launch, its needs, and its m, n and k.",
  },
}

---@class tilemlp.Tables
---@field indices string[] the enums that index them
---@field definitions string[]
---@field fields string[] the layer's, which refer to them

---@param stages tilemlp.Stages
---@param masks tilemlp.Masks
---@return tilemlp.Tables
return function(stages, masks)
  local tables = { indices = {}, definitions = {}, fields = {} }
  for _, kind in ipairs(TABLES) do
    local name, indices = kind[1], {}
    local list = entries[name](kind.of_model and stages.model or stages.allocate, masks)
    local lines = { "/* " .. kind[3] .. " */", ("static const %s %s[] = {"):format(kind[2], name) }
    for _, entry in ipairs(list) do
      indices[#indices + 1] = entry.index
      local open = entry.index and "[" .. entry.index .. "] = {" or "{"
      local close = entry.comment and "}, /* " .. entry.comment .. " */" or "},"
      c.append(lines, c.hanging(open, entry, close, WIDTH), "    ")
    end
    if list[1] then
      c.append(tables.definitions, c.append(lines, { "};", "" }))
      table.insert(tables.fields, "TABLE(" .. name .. "),")
    end
    if indices[1] then
      c.append(tables.indices, c.hanging("enum { ", indices, " };", c.COLUMNS))
    end
  end
  tables.definitions[#tables.definitions] = nil
  return tables
end

-- The local variables of a pass: for each buffer, the part of it that a tile covers.
local c = require("tilemlp.emit.c")
local text = require("tilemlp.text")

---@class tilemlp.Local
---@field name string
---@field define fun(width: integer): string[]

local windows = {}

--- The enum constant of an entry in one of the program's tables.
---@param list "buffer"|"saved"|"sum"
---@param name string
---@return string
function windows.index(list, name)
  return (name .. "_" .. list):upper()
end

--- The range of an axis that a tile covers. A buffer that holds only one tile, or one block, has
--- it at its start.
---@param program tilemlp.Program
---@param buffer tilemlp.Buffer
---@param name string the axis
---@param lifetime? string
---@return string
local function range(program, buffer, name, lifetime)
  local axis = program.axes[name]
  local holds_one = lifetime == "block" or (lifetime == "tile" and axis.follows == "tokens")
  if not axis.follows then
    return name
  elseif axis.follows == "units" and buffer.packing == "second_half" then
    return "second_half"
  end
  return (axis.times and "" or "tile->") .. (holds_one and "buffer_" or "") .. name
end

---@param program tilemlp.Program
---@param buffer tilemlp.Buffer
---@param tensor string
---@param lifetime? string
---@return string
local function window(program, buffer, tensor, lifetime)
  local cols = range(program, buffer, buffer.cols, lifetime)
  cols = buffer.slab and ("in_slabs(%s, %d)"):format(cols, buffer.slab) or cols
  local rows = range(program, buffer, buffer.gathered and "all_tokens" or buffer.rows, lifetime)
  return ("tilemlp_window(%s, %s, %s)"):format(tensor, rows, cols)
end

---@param buffer tilemlp.Buffer
---@return string
local function callers_tensor(buffer)
  local tensor = "call->" .. buffer.tensor
  tensor = buffer.param and ("%s[TILEMLP_%s]"):format(tensor, buffer.param:upper()) or tensor
  local first = ({ even_rows = 0, odd_rows = 1 })[buffer.packing]
  return first and ("alternate_rows(%s, %d)"):format(tensor, first) or tensor
end

---@param type_name string
---@param name string
---@param value string
---@param width integer
---@return string[]
local function define(type_name, name, value, width)
  local head = ("const %s %s ="):format(type_name, name)
  if #head + #value + 2 <= width then
    return { head .. " " .. value .. ";" }
  elseif #value + 5 <= width then
    return { head, "    " .. value .. ";" }
  end
  local open, first, rest = value:match("^([^(]*%()(.-), (.*)$")
  return { head .. " " .. open, "    " .. first .. ",", "    " .. rest .. ";" }
end

---@param program tilemlp.Program
---@param pass string
---@param buffer tilemlp.Buffer
---@param width integer
---@return string[]
local function define_buffer(program, pass, buffer, width)
  local name = buffer.name
  if buffer.tensor then
    local part = window(program, buffer, callers_tensor(buffer))
    if buffer.open_in then
      local head = "const tilemlp_share y = share_of_y("
      return c.list(head, { "call", "tile", part, buffer.open_in }, ");", width)
    elseif not buffer.result or buffer.result == "y" then
      return define("tilemlp_matrix", name, part, width)
    elseif buffer.self_summed then
      local head = "const tilemlp_sum " .. name .. " = tilemlp_callers_sum("
      return c.list(head, { "call", "TILEMLP_" .. buffer.result:upper(), part }, ");", width)
    end
    local head = "const tilemlp_share " .. name .. " = tilemlp_share_of("
    return c.list(head, { "call", "tile", windows.index("sum", name), part }, ");", width)
  end
  local home = program.homes[pass][name]
  local tensor = home and "call->buffers[" .. windows.index("buffer", home) .. "]" or "nowhere"
  local part = window(program, buffer, tensor, buffer.lifetime)
  if
    buffer.lifetime == "block"
    and buffer.rows == "tokens"
    and buffer.cols == "units"
    and not buffer.slab
  then
    local saved = buffer.kept and windows.index("saved", name) .. ", " or ""
    local helper = buffer.kept and "saved_or_scratch" or "scratch"
    part = ("%s(call, tile, %s%s)"):format(helper, saved, windows.index("buffer", home))
    return define("tilemlp_matrix", name, part, width)
  elseif not buffer.kept then
    return define("tilemlp_matrix", name, part, width)
  end
  local saved = window(program, buffer, "call->saved[" .. windows.index("saved", name) .. "]")
  return {
    "const tilemlp_matrix " .. name .. " = tile->kept",
    "    ? " .. saved,
    "    : " .. part .. ";",
  }
end

--- Every local that a pass's functions may use, each after those that it uses itself.
---@param program tilemlp.Program
---@param pass string
---@return tilemlp.Local[]
function windows.locals(program, pass)
  local locals = {}
  local function add(type_name, name, value)
    local function print_local(width)
      return define(type_name, name, value, width)
    end
    locals[#locals + 1] = { name = name, define = print_local }
  end
  add("tilemlp_matrix", "none", "{0}")
  add("tilemlp_tensor", "nowhere", "{0}")
  add("tilemlp_range", "second_half", "{call->units + tile->units.start, tile->units.count}")
  for _, name in ipairs(text.sorted_keys(program.axes)) do
    local axis = program.axes[name]
    if axis.length then
      add("tilemlp_range", name, ("{0, %d}"):format(axis.length))
    elseif axis.per_token then
      local times = axis.per_token > 1 and ("%d * "):format(axis.per_token) or ""
      add("tilemlp_range", name, "{0, " .. times .. "call->args->tokens}")
    end
    for _, prefix in ipairs(axis.times and { "", "buffer_" } or {}) do
      local scaled = ("%d * tile->%s%s"):format(axis.times, prefix, axis.follows)
      add("tilemlp_range", prefix .. name, ("{%s.start, %s.count}"):format(scaled, scaled))
    end
  end
  for _, record in ipairs(program.records) do
    add(record.struct, record.name, record.name .. "_of(call, tile)")
  end

  -- The caller's tensors, then the workspace, then the gradients.
  for rank = 1, 3 do
    for _, buffer in ipairs(program.buffers) do
      local function print_local(width)
        return define_buffer(program, pass, buffer, width)
      end
      if rank == (buffer.result and 3 or buffer.tensor and 1 or 2) then
        locals[#locals + 1] = { name = buffer.name, define = print_local }
      end
    end
  end
  return locals
end

--- The definitions of the locals that `body` uses, and of those that they use.
---@param locals tilemlp.Local[]
---@param body string[]
---@param width integer
---@return string[]
function windows.used_by(locals, body, width)
  local lines, used = {}, c.identifiers(body)
  for i = #locals, 1, -1 do
    if used[locals[i].name] then
      local definition = locals[i].define(width)
      c.identifiers(definition, used)
      lines = c.append(definition, lines)
    end
  end
  return lines
end

return windows

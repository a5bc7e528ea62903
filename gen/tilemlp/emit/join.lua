-- Joins a source file and the private files that it includes into one, in reading order.
--
-- Each `#if` on a LAYER_ macro is decided here, and all other conditionals are left to the
-- compiler. LAYER_ macros and tm_ functions that are then unused are dropped. Includes that stay
-- are gathered at the top.
local evaluate = require("tilemlp.emit.condition")

local COLUMNS = 100
local OPEN_NAMESPACE, CLOSE_NAMESPACE = "namespace {", "} // namespace"

--- Gives the path and text of a private file that `from` includes, or nothing for a public one.
---@alias tilemlp.Finder fun(name: string, from: string): string?, string?

---@class tilemlp.Conditional
---@field ours boolean whether it is decided here
---@field keeping boolean whether the lines of the current branch are kept
---@field done boolean whether no later branch can be kept

---@class tilemlp.Joiner
---@field find tilemlp.Finder
---@field lines string[]
---@field includes string[] the ones that stay
---@field includes_after? integer the line that they follow
---@field seen table<string, boolean> paths that are joined, and lines of `includes`
---@field macros table<string, integer>
---@field speaker string the file that the last line of code came from
---@field namespace_end? integer the line that closed a namespace, if no code has followed
local Joiner = {}
Joiner.__index = Joiner

--- Splits a file into its opening comment and the rest. An include guard becomes blank lines.
---@param source string
---@return string heading
---@return string body
local function split(source)
  local heading, body = source:match("^(/%*.-%*/\n)(.*)$")
  heading, body = heading or "", body or source
  local _, guarded = body:match("^#ifndef ([%w_]+)\n#define %1\n(.*\n)#endif[^\n]*\n$")
  return heading, guarded and "\n\n" .. guarded or body:gsub("^#pragma once", "")
end

---@param line string
function Joiner:append(line)
  if line ~= "" or self.lines[#self.lines] ~= "" then
    self.lines[#self.lines + 1] = line
  end
end

--- Where one file's anonymous namespace follows another's, they become one.
---@param line string
function Joiner:append_code(line)
  if line == OPEN_NAMESPACE and self.namespace_end then
    table.remove(self.lines, self.namespace_end)
  else
    self:append(line)
  end
  self.namespace_end = line == CLOSE_NAMESPACE and #self.lines or nil
  local name, value = line:match("^#define (LAYER_[%w_]+) (%d+)$")
  if name then
    self.macros[name] = tonumber(value) --[[@as integer]]
  end
end

--- Says which file the next lines come from. Its opening comment goes on from the banner.
---@param path string
---@param heading string
function Joiner:introduce(path, heading)
  local banner = "/* ==== " .. path .. " "
  banner = banner .. ("="):rep(COLUMNS - #banner - 3)
  self:append("")
  self:append(heading == "" and banner .. " */" or banner .. "\n *" .. heading:sub(3, -2))
  self:append("")
  self.speaker = path
end

--- Follows a conditional directive. Gives true if that has used the line up.
---@param open tilemlp.Conditional[] innermost last
---@param line string
---@param fail fun(message: string)
---@return boolean
function Joiner:follow(open, line, fail)
  local word, condition = line:match("^#%s*(%a+)%s*(.*)$")
  local inner = open[#open]
  if word == "if" or word == "ifdef" or word == "ifndef" then
    local ours = condition:find("%f[%w_]LAYER_") ~= nil
    if ours and word ~= "if" then
      fail("the spec's macros are always defined, so test their value with #if")
    end
    local keeping = inner.keeping and (not ours or evaluate(condition, self.macros, fail))
    open[#open + 1] = { ours = ours, keeping = keeping, done = keeping or not inner.keeping }
    return ours
  elseif word ~= "elif" and word ~= "else" and word ~= "endif" then
    return false
  elseif #open == 1 then
    fail("#" .. word .. " without #if")
  elseif word == "endif" then
    open[#open] = nil
  elseif inner.ours then
    inner.keeping = not inner.done and (word == "else" or evaluate(condition, self.macros, fail))
    inner.done = inner.done or inner.keeping
  end
  return inner.ours
end

--- Joins the file that a line includes, or gathers the line. Gives true if that has used it up.
---@param open tilemlp.Conditional[]
---@param line string
---@param from string
---@param fail fun(message: string)
---@return boolean
function Joiner:include(open, line, from, fail)
  if not line:find("^#include ") then
    return false
  end
  local name, path, source = line:match('^#include "([^"]*)"'), nil, nil
  if name then
    path, source = self.find(name, from)
  end
  for _, conditional in ipairs(open) do
    if not conditional.ours then
      return path ~= nil and fail("only the spec may decide whether " .. name .. " is included")
    end
  end
  if not self.seen[path or line] then
    self.seen[path or line] = true
    if path and source then
      self:add(path, source)
    else
      self.includes_after = self.includes_after or #self.lines
      table.insert(self.includes, line)
    end
  end
  return true
end

---@param path string
---@param source string
function Joiner:add(path, source)
  local heading, body = split(source)
  local open, number = { { ours = true, keeping = true } }, select(2, heading:gsub("\n", ""))
  local function fail(message)
    error(("%s:%d: %s"):format(path, number, message), 0)
  end
  if #self.lines == 0 then
    self.lines[1], heading = heading:sub(1, -2), ""
  end
  for line in body:gmatch("([^\n]*)\n") do
    number = number + 1
    local is_used = self:follow(open, line, fail)
      or not open[#open].keeping
      or self:include(open, line, path, fail)
    if line == "" and not is_used then
      self:append(line)
    elseif not is_used then
      if self.speaker ~= path then
        self:introduce(path, heading)
        heading = ""
      end
      self:append_code(line)
    end
  end
  if #open > 1 then
    fail("#if without #endif")
  end
end

---@param joined string
---@return string
local function without_unused_macros(joined)
  local mentions = {}
  for name in joined:gmatch("LAYER_[%w_]+") do
    mentions[name] = (mentions[name] or 0) + 1
  end
  return (
    joined:gsub("\n#define (LAYER_[%w_]+)[^\n]*", function(name)
      return mentions[name] == 1 and "" or nil
    end)
  )
end

--- Drops the tm_ functions that nothing calls, last first, since they call each other. A comment
--- may also speak of the function after its own, so it and its own stay while that one is called.
---@param joined string
---@return string
local function without_unused_functions(joined)
  local list = {}
  for from, name, to in joined:gmatch("()\nTILEMLP_INLINE float (tm_[%w_]+)%b() %b{}()") do
    list[#list + 1] = { from = from, name = name, to = to }
  end
  local needs_comment = false
  for i = #list, 1, -1 do
    local before, after = joined:sub(1, list[i].from - 1), joined:sub(list[i].to)
    local uncommented = before:sub(-2) == "*/" and before:match("^(.*)\n/%*")
    local is_called = after:find("%f[%w_]" .. list[i].name .. "%f[^%w_]") ~= nil
    if not is_called and not (uncommented and needs_comment) then
      joined = (uncommented or before) .. after
    end
    needs_comment = is_called and not uncommented
  end
  return joined
end

---@param path string
---@param source string
---@param find tilemlp.Finder
---@return string
return function(path, source, find)
  local joiner = { find = find, lines = {}, includes = {}, seen = {}, macros = {}, speaker = path }
  setmetatable(joiner, Joiner):add(path, source)
  table.sort(joiner.includes)
  local includes = "\n" .. table.concat(joiner.includes, "\n") .. "\n"
  table.insert(joiner.lines, (joiner.includes_after or 1) + 1, includes)
  local joined = without_unused_macros(without_unused_functions(table.concat(joiner.lines, "\n")))
  return (joined:gsub("\n\n\n+", "\n\n"):gsub("\n*$", "", 1)) .. "\n"
end

-- Which files a bundle has, and where each comes from.
local fill_holes = require("tilemlp.emit.holes")
local join = require("tilemlp.emit.join")
local render = require("tilemlp.emit.render")
local run_stages = require("tilemlp.stages")
local sharding = require("tilemlp.sharding")
local text = require("tilemlp.text")

local TARGET_EXTENSIONS = { cpu = ".c", cuda = ".cu" }

-- Where the file that an `#include "..."` names is looked for, after the includer's own folder.
local SEARCHED = {
  "templates/",
  "runtime/include/",
  "templates/common/",
  "templates/fp8/",
  "templates/adapters/",
  "",
}

-- The headers that a joined file still includes. Every bundle has the runtime's two.
local RUNTIME_HEADERS = { "tilemlp.h", "tilemlp_layer.h" }

local SELF_CHECK_FILES = { "^check/", "_check%.c$", "_formula%.h$", "_spec%.h$" }

---@class tilemlp.Contents
---@field sources table<string, string> the files under templates/ and runtime/, by path
---@field origins table<string, string> for each path in the bundle, the source that it is made from
---@field holes tilemlp.Holes
---@field target string
local Contents = {}
Contents.__index = Contents

--- Takes the C and CUDA files that lie directly in `from`; both folders end in a slash.
---@param from string
---@param to string
function Contents:copy_folder(from, to)
  for path in pairs(self.sources) do
    local folder, file = path:match("^(.*/)([^/.][^/]*%.[ch]u?h?)$")
    if folder == from then
      self.origins[to .. file] = path
    end
  end
end

--- The bundle's paths that match `pattern`, as words.
---@param pattern string
---@return string[]
function Contents:matching(pattern)
  local paths = {}
  for _, path in ipairs(text.sorted_keys(self.origins)) do
    paths[#paths + 1] = path:find(pattern) and path or nil
  end
  return paths
end

--- The source that `#include "name"` means in the source `from`. It may be a template.
---@param name string
---@param from? string
---@return string?
function Contents:locate(name, from)
  for i = from and 0 or 1, #SEARCHED do
    local folder = SEARCHED[i] or (from or ""):match("^.*/")
    local path = (folder .. name):gsub("[^/.]+/%.%./", "")
    if self.sources[path] or self.sources[path .. ".in"] then
      return self.sources[path] and path or path .. ".in"
    end
  end
end

--- Adds a header of the runtime, and the others that it includes.
---@param name string
---@param from? string
function Contents:add_runtime_header(name, from)
  local origin = self:locate(name, from) or ""
  local path = "runtime/" .. name
  if
    origin:find("/tilemlp[^/]*$")
    and not origin:find("^runtime/ranks/")
    and not self.origins[path]
  then
    self.origins[path] = origin
    self:add_runtime_headers_of(origin)
  end
end

---@param origin string
function Contents:add_runtime_headers_of(origin)
  for name in self:text(origin, true):gmatch('\n#include "([^"]*)"') do
    self:add_runtime_header(name, origin)
  end
end

--- Fills the holes that list files, so that a build never picks up a stray one.
function Contents:list_files()
  local holes = self.holes
  local lists = {
    layer_sources = { holes.name .. "_program.c", holes.target_source },
    runtime_sources = self:matching("^runtime/[^/]*%.c$"),
    check_sources = self:matching("^check/.*%.c$"),
    headers = self:matching("%.c?u?h$"),
  }
  table.insert(lists.check_sources, 1, holes.name .. "_check.c")
  for name, paths in pairs(lists) do
    holes[name] = paths
    holes[name .. "_make"] = table.concat(text.fill(paths, "", "  ", 78), " \\\n")
  end

  holes.runtime_parts = {}
  for _, path in ipairs(text.sorted_keys(self.sources)) do
    local part = not path:find("^runtime/ranks/") and path:match("^runtime/[^.]*%.c$")
    holes.runtime_parts[#holes.runtime_parts + 1] = part and '#include "' .. part .. '"' or nil
  end
end

--- A source's text, with a template's holes filled unless `raw`.
---@param origin string
---@param raw? boolean
---@return string
function Contents:text(origin, raw)
  local source = self.sources[origin] or error("this installation of tilemlp lacks " .. origin, 0)
  source = source:find("\r", 1, true) and source:gsub("\r\n", "\n") or source
  return origin:find("%.in$") and not raw and render(source, self.holes, origin) or source
end

--- A source with every file that it includes inside it, but for the headers that all bundles have.
---@param origin string
---@return string
function Contents:joined(origin)
  local public = {}
  for _, name in ipairs(RUNTIME_HEADERS) do
    public[name] = true
  end
  return join(origin, self:text(origin), function(name, from)
    if public[name] or self.origins[name] and not name:find("/") then
      return nil
    elseif name == "bundle/kernels.h" then
      return name, ('#include "%s_kernels.h"\n'):format(self.holes.name)
    elseif name:find("^ranks/") then
      local path = "runtime/" .. name
      return not self.origins[path] and path or nil, self:text(path)
    end
    local path = self:locate(name, from) or error(from .. ": there is no " .. name, 0)
    return path, self:text(path)
  end)
end

--- Makes a C file say where it came from, if its template does not.
---@param contents string
---@param path string
---@param origin string
---@param version string
---@return string
local function stamped(contents, path, origin, version)
  if not path:find("%.[ch]u?h?$") or contents:find("Generated by tilemlp", 1, true) then
    return contents
  end
  return ("/* Generated by tilemlp %s from %s. */\n%s"):format(version, origin, contents)
end

---@class tilemlp.BundleOptions
---@field no_check? boolean leave the self-check out

---@param spec tilemlp.Spec
---@param target string
---@param sources table<string, string>
---@param version string
---@param options? tilemlp.BundleOptions
---@return table<string, string>
return function(spec, target, sources, version, options)
  local extension = TARGET_EXTENSIONS[target]
  if not extension then
    error("target: expected cpu or cuda, got " .. text.describe(target), 0)
  end

  local name, holes = spec.name, fill_holes(spec, run_stages(spec, target))
  holes.version = version
  holes.target, holes.cuda = target, target == "cuda"
  holes.target_source = name .. "_" .. target .. extension
  holes.checked = not (options and options.no_check)
  holes.remake_options = "--target " .. target .. (holes.checked and "" or " --no-check")

  local origins = {
    [name .. ".h"] = "templates/bundle/public.h.in",
    [name .. "_program.c"] = "templates/bundle/program.c.in",
    [name .. "_kernels.h"] = "templates/bundle/kernels.h.in",
    [name .. "_spec.h"] = "templates/bundle/spec.h.in",
    [name .. "_spec.lua"] = "templates/bundle/spec.lua.in",
    [name .. "_formula.h"] = "templates/bundle/formula.h.in",
    [name .. "_check.c"] = "templates/check/check.c.in",
    [holes.target_source] = "templates/" .. target .. "/target" .. extension .. ".in",
    ["runtime/tilemlp.c"] = "templates/bundle/runtime.c.in",
    ["Makefile"] = "templates/bundle/Makefile.in",
    ["CMakeLists.txt"] = "templates/bundle/CMakeLists.txt.in",
    ["README.md"] = "templates/bundle/README.md.in",
  }
  local contents = { sources = sources, origins = origins, holes = holes, target = target }
  setmetatable(contents, Contents)
  for _, header in ipairs(RUNTIME_HEADERS) do
    contents:add_runtime_header(header)
  end
  local public_header = contents:text("runtime/include/tilemlp.h")
  holes.runtime_version = public_header:match("#define TILEMLP_RUNTIME_VERSION (%d+)")

  contents:copy_folder("templates/check/", "check/")
  sharding.extend(spec, contents)
  if spec.compute == "fp8" then
    contents:add_runtime_header("tilemlp_fp8.h")
  end
  if holes.has_ties then
    origins[name .. "_ties.h"] = "templates/bundle/ties.h.in"
  end
  if holes.has_calls then
    -- Not under runtime/, which a program may take from another of its bundles.
    origins["tilemlp_adapters.h"] = "templates/adapters/tilemlp_adapters.h"
    origins[name .. "_calls.h"] = "templates/adapters/calls.h.in"
  end
  for _, pattern in ipairs(holes.checked and {} or SELF_CHECK_FILES) do
    for _, path in ipairs(contents:matching(pattern)) do
      origins[path] = path == name .. ".h" and origins[path] or nil
    end
  end
  contents:list_files()

  local files = {}
  for _, path in ipairs(text.sorted_keys(origins)) do
    local origin = origins[path]
    local is_joined = path == holes.target_source or path:find("^runtime/.*%.cu?$")
    local made = is_joined and contents:joined(origin) or contents:text(origin)
    files[path] = stamped(made, path, origin, version)
  end
  return files
end

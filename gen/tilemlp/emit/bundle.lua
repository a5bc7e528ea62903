-- Which files a bundle has, and where each comes from.
local build_program = require("tilemlp.program")
local compute = require("tilemlp.compute")
local fill_holes = require("tilemlp.files.holes")
local render = require("tilemlp.emit.render")
local sharding = require("tilemlp.sharding")
local text = require("tilemlp.text")

local TARGET_EXTENSIONS = { cpu = ".c", cuda = ".cu" }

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
end

---@param spec tilemlp.Spec
---@param target string
---@param sources table<string, string>
---@param version string
---@return table<string, string>
return function(spec, target, sources, version)
  local extension = TARGET_EXTENSIONS[target]
  if not extension then
    error("target: expected cpu or cuda, got " .. text.describe(target), 0)
  end
  local function source(path)
    return sources[path] or error("this installation of tilemlp lacks " .. path, 0)
  end

  local name, holes = spec.name, fill_holes(spec, build_program(spec))
  holes.version = version
  holes.runtime_version = source("runtime/tilemlp.h"):match("#define TILEMLP_RUNTIME_VERSION (%d+)")
  holes.target, holes.cuda = target, target == "cuda"
  holes.target_source = name .. "_" .. target .. extension

  local origins = {
    [name .. ".h"] = "templates/bundle/public.h.in",
    [name .. "_program.c"] = "templates/bundle/program.c.in",
    [name .. "_spec.h"] = "templates/bundle/spec.h.in",
    [name .. "_spec.lua"] = "templates/bundle/spec.lua.in",
    [name .. "_activation.h"] = "templates/bundle/activation.h.in",
    [name .. "_formula.h"] = "templates/bundle/formula.h.in",
    [name .. "_check.c"] = "templates/check/check.c.in",
    [holes.target_source] = "templates/" .. target .. "/target" .. extension .. ".in",
    ["Makefile"] = "templates/bundle/Makefile.in",
    ["CMakeLists.txt"] = "templates/bundle/CMakeLists.txt.in",
    ["README.md"] = "templates/bundle/README.md.in",
  }
  local contents = { sources = sources, origins = origins, holes = holes, target = target }
  setmetatable(contents, Contents)
  contents:copy_folder("templates/" .. target .. "/", target .. "/")
  contents:copy_folder("templates/check/", "check/")
  contents:copy_folder("runtime/", "runtime/")
  compute.extend(spec, contents)
  sharding.extend(spec, contents)
  contents:list_files()

  local files = {}
  for _, path in ipairs(text.sorted_keys(origins)) do
    local origin = origins[path]
    files[path] = origin:find("%.in$") and render(source(origin), holes, origin) or source(origin)
  end
  return files
end

-- The compiler's core: spec text -> checked spec -> model -> lowered program -> files.
-- It reads no file and prints nothing. The command line and the Python binding both call it.
local bundle = require("tilemlp.emit.bundle")

local tilemlp = { version = "0.1.0" }

--- load(source, options): a checked spec from Lua text or a table, or nil and all its mistakes.
tilemlp.load = require("tilemlp.spec.load")

--- stages(spec, target): the program after each stage of the compiler, as plain data.
tilemlp.stages = require("tilemlp.stages")

--- A bundle's files, as a map from path to text, or nil and what went wrong.
---@param spec tilemlp.Spec from `load`
---@param target "cpu"|"cuda"
---@param sources table<string, string> the files under templates/ and runtime/, by that path
---@param options? tilemlp.BundleOptions
---@return table<string, string>? files
---@return string? problem
function tilemlp.generate(spec, target, sources, options)
  local ok, result = pcall(bundle, spec, target, sources, tilemlp.version, options)
  if ok then
    return result
  end
  return nil, tostring(result)
end

local neutral = require("tilemlp.locale").neutral
tilemlp.load = neutral(tilemlp.load)
tilemlp.stages = neutral(tilemlp.stages)
tilemlp.generate = neutral(tilemlp.generate)

return tilemlp

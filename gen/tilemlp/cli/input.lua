-- Reads what the command line calls SPEC: a Lua spec, a config.json, a model's folder, or the
-- name of a shipped spec.
local import = require("tilemlp.import.config")
local json = require("dkjson")
local locate = require("tilemlp.cli.locate")
local system = require("tilemlp.cli.system")
local text = require("tilemlp.text")
local tilemlp = require("tilemlp")

local input = {}

local MAX_CONFIG_BYTES = 2 * 1024 * 1024

---@param arguments tilemlp.Arguments
---@return string path
---@return string source
local function read_source(arguments)
  local path = locate(arguments.spec, arguments.root)
  return path, system.expect(system.read(path, MAX_CONFIG_BYTES + 1))
end

---@param path string
---@param source string
---@return boolean
local function is_config(path, source)
  return path:lower():find("%.json$") ~= nil or text.normalize(source):find('^%s*{%s*"') ~= nil
end

--- Python writes Infinity and NaN bare, which is not JSON. This rewrites them in the form that
--- newer versions of transformers use, and leaves strings alone.
---@param source string
---@return string
local function tag_special_floats(source)
  local function tag(word)
    local special = word == "Infinity" or word == "-Infinity" or word == "NaN"
    return special and '{"__float__": "' .. word .. '"}' or nil
  end
  local unambiguous = source:gsub("\\.", { ['\\"'] = "\\u0022" })
  return (
    unambiguous:gsub('([^"]*)("?[^"]*"?)', function(bare, quoted)
      return bare:gsub("%-?[A-Za-z]+", tag) .. quoted
    end)
  )
end

---@param path string
---@param source string
---@return table
local function decode(path, source)
  if #source > MAX_CONFIG_BYTES then
    system.fail(path .. ": is larger than 2 MiB, the limit for a config")
  elseif source:find("^version https://git%-lfs") then
    system.fail(path .. ": is a Git LFS pointer, not the config; run git lfs pull")
  end
  source = tag_special_floats(text.normalize(source))
  local ok, document, position, problem = pcall(json.decode, source)
  if not ok then
    problem = "nested too deeply"
  elseif not problem and source:find("%S", position) then
    problem = "more text follows the object"
  elseif not problem and (type(document) ~= "table" or document[1] ~= nil) then
    problem = "expected an object"
  end
  if problem then
    system.fail(path .. ": not a JSON config: " .. text.printable(problem, 200))
  end
  return document --[[@as table]]
end

---@param source string|table
---@param path string
---@param arguments tilemlp.Arguments
---@return tilemlp.Spec
local function check(source, path, arguments)
  return system.expect(tilemlp.load(source, { origin = path, set = arguments.set }))
end

---@param path string
---@param source string
---@param arguments tilemlp.Arguments
---@return tilemlp.Spec
---@return string[] notes
local function from_config(path, source, arguments)
  local overridden = {}
  for _, setting in ipairs(arguments.set) do
    overridden[setting:match("^%s*([%w_]*)")] = true
  end
  local given, remarks = import(decode(path, source), overridden, arguments.experts)
  local problems = path .. ": " .. table.concat(remarks, "\n" .. path .. ": ")
  return check(system.expect(given, problems), path, arguments), remarks
end

---@param arguments tilemlp.Arguments
---@return tilemlp.Spec
---@return string[] notes
function input.config(arguments)
  local path, source = read_source(arguments)
  if path:find("%.lua$") then
    system.fail(path .. ": is a spec already; import takes a config.json, and explain shows a spec")
  end
  return from_config(path, source, arguments)
end

--- Notes on how a config was read go to standard error.
---@param arguments tilemlp.Arguments
---@return tilemlp.Spec
function input.spec(arguments)
  local path, source = read_source(arguments)
  if not is_config(path, source) then
    local spec = check(source, path, arguments)
    if arguments.experts and not spec.experts then
      local advice = "give it experts = { count = N, top_k = K }, or name a config.json"
      system.fail(path .. ": --experts: this spec has none; " .. advice)
    end
    return spec
  end
  local spec, notes = from_config(path, source, arguments)
  for _, note in ipairs(notes) do
    io.stderr:write("note: ", note, "\n")
  end
  return spec
end

return input

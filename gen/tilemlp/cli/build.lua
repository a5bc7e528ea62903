-- From a checked spec to a bundle on disk, and on to its programs.
local folder = require("tilemlp.cli.folder")
local system = require("tilemlp.cli.system")
local tilemlp = require("tilemlp")

local build = {}

---@return boolean
function build.has_nvcc()
  local test = 'command -v "${NVCC:-nvcc}" || test -x "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc"'
  return (system.capture({ "sh", "-c", test }))
end

--- An existing bundle keeps its target, so that remaking or checking it needs no GPU.
---@param arguments tilemlp.Arguments
---@return "cpu"|"cuda"
function build.choose_target(arguments)
  local chosen = arguments.target or (arguments.output and folder.manifest(arguments.output).target)
  if chosen then
    return chosen
  elseif os.getenv("CUDA_VISIBLE_DEVICES") == "" then
    return "cpu"
  end
  local listed, devices = system.capture({ "nvidia-smi", "-L" })
  return listed and devices:find("GPU %d") and build.has_nvcc() and "cuda" or "cpu"
end

---@param spec tilemlp.Spec
---@param target "cpu"|"cuda"
---@param path string
---@param arguments tilemlp.Arguments
---@return tilemlp.Change[]
function build.changes(spec, target, path, arguments)
  local files = system.expect(tilemlp.generate(spec, target, system.read_sources(arguments.root)))
  return folder.changes(path, files, target)
end

--- Writes the bundle, unless that would lose someone's work.
---@param changes tilemlp.Change[]
---@param path string
---@param arguments tilemlp.Arguments
function build.write(changes, path, arguments)
  local refusals = {}
  for _, change in ipairs(changes) do
    local file = path .. "/" .. change.file
    if change.state == "foreign" then
      refusals[#refusals + 1] = file .. ": tilemlp did not write it; move it, or choose another -o"
    elseif change.state == "edited" and not arguments.force then
      -- An edit to the bundle's own spec is not lost when that is the spec being compiled.
      if not system.capture({ "test", file, "-ef", arguments.spec }) then
        refusals[#refusals + 1] = file .. ": edited since it was generated; --force overwrites it"
      end
    end
  end
  if #refusals > 0 then
    system.fail(table.concat(refusals, "\n") .. "\nNothing was written.")
  end
  folder.apply(path, changes)
end

--- Calls `action` with `kept`, or else with a temporary folder that is removed afterwards.
---@param kept? string
---@param action fun(path: string)
function build.in_folder(kept, action)
  local path = kept or system.must({ "mktemp", "-d", "-t", "tilemlp.XXXXXX" })
  system.finally(function()
    action(path)
  end, function()
    if not kept then
      system.capture({ "rm", "-rf", "--", path })
    end
  end)
end

--- A make that started us must not hand its own variables to the bundle's.
---@param path string
---@param ... string variables and goals
---@return string[]
function build.make_command(path, ...)
  return { "env", "MAKEFLAGS=", "make", "-sj2", "-C", path, "BUILD=build", ... }
end

return build

-- From a checked spec to a bundle on disk, and on to its programs.
local folder = require("tilemlp.cli.folder")
local lock = require("tilemlp.cli.lock")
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
  -- A bundle stays without its self-check until that is asked for, or a command needs to run it.
  local may_go_without = arguments.command == "generate" and not arguments.self_check
  local no_check = may_go_without and (arguments.no_check or folder.manifest(path).no_check)
  local sources = system.read_sources(arguments.root)
  local files = system.expect(tilemlp.generate(spec, target, sources, { no_check = no_check }))
  return folder.changes(path, files, target, no_check)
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

local ELSEWHERE = "Choose another folder with -o, or for a temporary one with TMPDIR."

--- Programs cannot start from a file system that is mounted noexec. It is better to say so before
--- a long build.
---@param path string
local function require_executable(path)
  local probe = 'f=$(mktemp -p "$0") || exit 0; chmod +x "$f"; [ -x "$f" ]; s=$?; rm "$f"; exit $s'
  if not system.capture({ "sh", "-c", probe, path }) then
    system.fail(path .. ": programs cannot run there, as on a noexec mount.\n" .. ELSEWHERE)
  end
end

--- Calls `action` with a folder to build and run in: `kept`, or else a temporary one that is
--- removed afterwards.
---@param kept? string
---@param action fun(path: string)
function build.in_folder(kept, action)
  local made, path = true, kept
  if not path then
    made, path = system.capture({ "mktemp", "-d", "-t", "tilemlp.XXXXXX" })
  end
  if not made then
    system.fail(path .. "\n" .. ELSEWHERE)
  end
  system.finally(function()
    lock(path, function()
      require_executable(path)
      action(path)
    end)
  end, function()
    if not kept then
      system.capture({ "rm", "-rf", "--", path })
    end
  end)
end

--- Ends the command after a failed build, with its log and the likely cause.
---@param log string
---@param path string
---@param needs string what the build needs besides make and a C compiler
function build.fail(log, path, needs)
  local cause = "It needs make, a C compiler and " .. needs
  if log:find("No space left on device") or log:find("Disk quota exceeded") then
    cause = "The disk is full, under " .. path .. " or the compiler's TMPDIR.\n" .. ELSEWHERE
  end
  system.fail(log .. "\nThe bundle did not build. " .. cause)
end

--- A make that started us must not hand its own variables to the bundle's. The log is in
--- English, for `build.fail` to read.
---@param path string
---@param ... string variables and goals
---@return string[]
function build.make_command(path, ...)
  return { "env", "MAKEFLAGS=", "LC_ALL=C", "make", "-sj2", "-C", path, "BUILD=build", ... }
end

return build

-- Reads what the command line calls SPEC.
local system = require("tilemlp.cli.system")
local tilemlp = require("tilemlp")

local input = {}

---@param path string
---@param settings string[]
---@return tilemlp.Spec
function input.spec(path, settings)
  local source, problem = system.read(path, 2 ^ 20)
  local spec
  if source then
    spec, problem = tilemlp.load(source, { origin = path, set = settings })
  end
  return spec or system.fail(problem)
end

return input

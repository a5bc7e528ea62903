-- Everything that the compiler knows about the `sharding` key.
local values = require("tilemlp.spec.values")

local sharding = {}

sharding.read = values.choice({ "none", "ddp", "fsdp", "tensor" })

--- The key's rules against the rest of the spec; any key may be nil.
---@param spec tilemlp.Spec
---@param fail fun(key: string, message: string)
function sharding.check(spec, fail)
  if spec.sharding and spec.sharding ~= "none" then
    fail("sharding", '"' .. spec.sharding .. '" is not available in this version')
  end
end

--- Adds what a sharded spec needs to a bundle, before its templates are rendered.
---@param spec tilemlp.Spec
---@param contents tilemlp.Contents
function sharding.extend(spec, contents)
  if spec.sharding ~= "none" then
    contents:copy_folder("runtime/ranks/", "runtime/ranks/")
  end
end

--- The words that start the self-check `program` on `ranks` processes.
---@param spec tilemlp.Spec
---@param program string
---@param ranks integer
---@return string[]? command
---@return string? problem
function sharding.check_command(spec, program, ranks)
  if ranks > 1 and spec.sharding == "none" then
    return nil, "--ranks needs a sharded spec: add --set sharding=ddp, fsdp or tensor"
  end
  return { program }
end

return sharding

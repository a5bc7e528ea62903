-- Everything that the compiler knows about the `compute` key.
local values = require("tilemlp.spec.values")

local compute = {}

compute.read = values.choice({ "dtype", "fp8" }, { e4m3 = "fp8", float8 = "fp8" })

-- TILEMLP_FP8_ALIGNMENT in templates/bundle/kernels.h.in.
local ALIGNMENT = 16

---@param spec tilemlp.Spec
---@param fail fun(key: string, message: string)
function compute.rule(spec, fail)
  if spec.compute ~= "fp8" then
    return
  end
  if spec.dtype == "fp32" then
    fail("compute", '"fp8" needs dtype = "bf16" or "fp16"; gradients may still be fp32')
  end
  for _, size in ipairs({ "hidden", "intermediate" }) do
    if (spec[size] or 0) % ALIGNMENT ~= 0 then
      local message = '"fp8" needs sizes that are multiples of %d, but %s is %d'
      fail("compute", message:format(ALIGNMENT, size, spec[size]))
    end
  end
end

return compute

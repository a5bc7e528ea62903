-- The second stage: rewrites a model for the arithmetic that its spec asks for.
local rewrite_for_fp8 = require("tilemlp.lower.fp8")

---@param model tilemlp.Program
---@param spec tilemlp.Spec
---@return tilemlp.Program
return function(model, spec)
  local program = model:copy()
  if spec.compute == "fp8" then
    rewrite_for_fp8(program)
  end
  return program
end

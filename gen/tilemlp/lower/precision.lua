-- The second stage: rewrites a model for the arithmetic that its spec asks for.
local rewrite_for_fp8 = require("tilemlp.lower.fp8")
local rewrite_for_nf4 = require("tilemlp.lower.nf4")

---@param model tilemlp.Program
---@param spec tilemlp.Spec
---@return tilemlp.Program
return function(model, spec)
  local program = model:copy()
  if spec.compute == "fp8" then
    rewrite_for_fp8(program)
  end
  if spec.weights == "nf4" then
    rewrite_for_nf4(program)
  end
  return program
end

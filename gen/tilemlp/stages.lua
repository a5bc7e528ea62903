-- The compiler's stages, in order. Each is a pure function of the one before.
local allocate = require("tilemlp.lower.allocate")
local build_model = require("tilemlp.model.build")
local fuse = require("tilemlp.lower.fuse")
local precision = require("tilemlp.lower.precision")

---@class tilemlp.Stages the program after each
---@field model tilemlp.Program
---@field precision tilemlp.Program
---@field fuse tilemlp.Program
---@field allocate tilemlp.Program

---@param spec tilemlp.Spec
---@param target "cpu"|"cuda"
---@return tilemlp.Stages
return function(spec, target)
  local stages = { model = build_model(spec) }
  stages.precision = precision(stages.model, spec)
  stages.fuse = fuse(stages.precision, target)
  stages.allocate = allocate(stages.fuse)
  return stages
end

-- Where FP8's scales lie, and which belong to which buffer. templates/fp8/recipe.h says how their
-- values are found.
--
-- Each axis has a buffer whose rows are vectors along it. The records `token_scales` and
-- `unit_scales` name the rows of the first two.

---@class tilemlp.Scales
---@field program tilemlp.Program
---@field projection table<string, integer> from 0, for its weight and for its gradient
---@field down string the weight that value_grad is made with
local Scales = {}
Scales.__index = Scales

-- A vector of pairs runs on into the next row, which has no second projection to hold.
-- No row may serve twice: a tile's first casts write theirs while the tile before reads its own.
local ROWS = { value = 0, value_cast = 1, backproject = 10, backproject_norms = 11 }
local PER_PROJECTION = { "project", "project_norms", "pre_grad", "pre_grad_cast" }
local VECTORS, HIDDEN_VECTORS, LARGEST = 12, 3, 16

---@param buffer string
---@param row integer
---@return string
local function vector(buffer, row)
  return ("vector(%s, %d)"):format(buffer, row)
end

---@param program tilemlp.Program
local function declare_buffers(program)
  program.axes.vectors = { length = VECTORS }
  program.axes.three = { length = HIDDEN_VECTORS }
  program.axes.sixteen = { length = LARGEST }
  for _, buffer in ipairs({
    { name = "largest_unit", rows = "one", cols = "sixteen", lifetime = "call" },
    { name = "hidden_vectors", rows = "three", cols = "hidden", lifetime = "call" },
    { name = "unit_vectors", rows = "vectors", cols = "units", lifetime = "call" },
    { name = "token_vectors", rows = "vectors", cols = "tokens", lifetime = "tile" },
  }) do
    buffer.format, buffer.always = "fp32", true
    program:declare(buffer)
  end
  if program.paired then
    local view = { name = "pair_vectors", rows = "vectors", cols = "pairs", lifetime = "call" }
    program:declare(view).within = "unit_vectors"
  end
end

---@param loop "tokens"|"units"
---@param projections tilemlp.Operation[]
---@param derivative tilemlp.Needs
function Scales:declare_record(loop, projections, derivative)
  local name = loop:sub(1, -2)
  local own = name .. "_vectors"
  local projected = loop == "units" and self.program.paired and "pair_vectors" or own
  local tie = loop == "units" and self.projection[self.down]
  local fields = {
    { "count", "tile->" .. loop .. ".count" },
    { "largest", "largest_unit.data" },
    { "value", vector(own, ROWS.value) },
    { "value_cast", vector(own, ROWS.value_cast) },
  }
  for i, field in ipairs(PER_PROJECTION) do
    local vectors = {}
    for j = 1, loop == "units" and #projections or 1 do
      vectors[j] = vector(projected, 2 * i + j - 1)
    end
    fields[#fields + 1] = { field, vectors }
  end
  for i, field in ipairs({ "backproject", "backproject_norms" }) do
    local value = tie and vector(projected, 2 * i + tie) or vector(own, ROWS[field])
    fields[#fields + 1] = { field, { when = derivative, value = value, otherwise = "NULL" } }
  end
  if loop == "units" and projections[1].bias then
    local biases = {}
    for i, product in ipairs(projections) do
      biases[i] = product.bias .. ".data"
    end
    fields[#fields + 1] = { "biases", biases }
  end
  table.insert(
    self.program.records,
    { name = name .. "_scales", struct = "tilemlp_scales", fields = fields }
  )
end

--- Adds the scales' buffers and records to a program whose products are still the model's.
---@param program tilemlp.Program
---@param derivative tilemlp.Operation
---@return tilemlp.Scales
function Scales.new(program, derivative)
  local down = assert(program:writer("backward", "value_grad")).terms[1][2]
  local scales = setmetatable({ program = program, projection = {}, down = down }, Scales)
  local projections = {}
  for i, grad in ipairs(derivative.outputs) do
    projections[i] = assert(program:writer("forward", derivative.inputs[i]))
    scales.projection[grad], scales.projection[projections[i].terms[1][2]] = i - 1, i - 1
  end
  declare_buffers(program)
  scales:declare_record("tokens", projections, derivative.needs)
  scales:declare_record("units", projections, derivative.needs)
  return scales
end

--- A buffer's scales along one of its axes, and the norms that are found with them. The terms of a
--- sum share their scales: the weights in dx, and x and dy in a tied gradient.
---@param name string
---@param axis string
---@return string scales
---@return string? norms
function Scales:along(name, axis)
  local tensor, projection = self.program:buffer(name).tensor, self.projection[name]
  if axis == "hidden" then
    local own = tensor == "dy" and not self.projection[self.down]
    return vector("hidden_vectors", tensor == "weights" and 0 or own and 2 or 1)
  end
  local record = axis == "tokens" and "token_scales." or "unit_scales."
  local index = ("[%d]"):format(axis == "tokens" and 0 or projection or 0)
  if not tensor then
    return record .. (projection and "pre_grad" .. index or "value")
  elseif projection or tensor == "x" then
    return record .. "project" .. index, record .. "project_norms" .. index
  end
  return record .. "backproject", record .. "backproject_norms"
end

return Scales

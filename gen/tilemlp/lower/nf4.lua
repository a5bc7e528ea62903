-- Rewrites a program whose weights are NF4: each becomes a buffer of the workspace, which a kernel
-- fills from the caller's codes.
--
-- That buffer holds one block of units, and is filled again only when the block changes. So a plan
-- with one block widens once per pass, and a small budget trades time for memory. Forward then has
-- blocks too, over which y is summed in fp32. FP8 casts whole weights, so it widens them whole.
local Program = require("tilemlp.model.program")
local needs = require("tilemlp.model.needs")

--- Where a weight's block starts along an axis of the caller's tensor, as C.
---@param program tilemlp.Program
---@param weight tilemlp.Buffer
---@param axis string
---@return string
local function start_along(program, weight, axis)
  if not program.axes[axis].follows then
    return "0"
  end
  local starts = {
    second_half = "second_half.start",
    even_rows = "2 * tile->units.start",
    odd_rows = "(2 * tile->units.start) + 1",
  }
  return starts[weight.packing] or (axis == "pairs" and "pairs.start" or "tile->units.start")
end

---@param program tilemlp.Program
---@param weight tilemlp.Buffer as the caller holds it
---@param place "call"|"block"
---@return table
local function widening_of(program, weight, place)
  local alternates = weight.packing == "even_rows" or weight.packing == "odd_rows"
  local from = ("codes_of(call, TILEMLP_%s, %s, %s, %d)"):format(
    weight.param:upper(),
    start_along(program, weight, weight.rows),
    start_along(program, weight, weight.cols),
    alternates and 2 or 1
  )
  return {
    kind = "cast",
    name = weight.name .. "_widening",
    text = ("%s = %s, widened from NF4"):format(weight.name, weight.param),
    kernel = "widen_nf4",
    struct = "tilemlp_nf4_widening",
    place = place,
    when = place == "block" and "new_units" or nil,
    inputs = {},
    outputs = { weight.name },
    fields = { { "from", from }, { "to", weight.name } },
  }
end

---@param operations tilemlp.Operation[]
---@param name string a buffer
---@return tilemlp.Needs
local function needs_of_readers(operations, name)
  local all = {}
  for _, operation in ipairs(operations) do
    for _, input in ipairs(operation.inputs) do
      all = input == name and needs.union(all, operation.needs) or all
    end
  end
  return all
end

--- An fp32 y is its own accumulator.
---@param program tilemlp.Program
local function sum_y_over_blocks(program)
  program.forward_blocks = true
  program:buffer("y").open_in = program.dtype == "fp32" and "none" or "y_total"
  if program.dtype ~= "fp32" then
    local total = { name = "y_total", rows = "tokens", cols = "hidden", lifetime = "tile" }
    total.format, total.padded = "fp32", true
    program:declare(total)
    table.insert(assert(program:writer("forward", "y")).inputs, total.name)
  end
end

---@param program tilemlp.Program
return function(program)
  local place = program.fused_only and "call" or "block"
  local first = { forward = program.forward[1], backward = program.backward[1] }
  for _, weight in ipairs(program.buffers) do
    if weight.format == "nf4" then
      for _, pass in ipairs(Program.PASSES) do
        local widening = widening_of(program, weight, place)
        widening.needs = needs_of_readers(program[pass], weight.name)
        program:insert(pass, widening, first[pass])
      end
      weight.tensor, weight.param, weight.packing, weight.format = nil, nil, nil, nil
      weight.lifetime, weight.padded = place, true
    end
  end
  if place == "block" then
    sum_y_over_blocks(program)
  end
end

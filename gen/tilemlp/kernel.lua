-- How the fused kernels are configured: the `kernel` key, and the heuristic for what it leaves out.
-- No choice here changes a result.
local values = require("tilemlp.spec.values")

local kernel = {}

---@class tilemlp.Kernel
---@field band integer how many 256-row pairs of items the grid walks down before it moves right
---@field width integer the item width of the products whose result is `hidden` columns wide

local DEFAULT_BAND, MAX_BAND = 8, 64
local OTHER_BANDS = { 4, 16 }

-- The cycles that one step of an item's main loop takes on an H100, widest item first. They fall
-- more slowly than the width, because shared memory bounds a narrow item.
local WIDTHS = { 256, 224, 192, 128 }
local STEP_CYCLES = { [256] = 1024, [224] = 937, [192] = 812, [128] = 690 }

---@type tilemlp.Reader
function kernel.read(value)
  return values.expected("a table such as { band = 8, width = 224 }", value)
end

kernel.read_band = values.count(MAX_BAND)

---@type tilemlp.Reader
function kernel.read_width(value)
  local width = values.count(WIDTHS[1])(value)
  if not STEP_CYCLES[width] then
    return values.expected("128, 192, 224 or 256", value)
  end
  return width
end

--- The cycles of one step across a whole row of items.
---@param hidden integer
---@param width integer
---@return integer
local function row_cycles(hidden, width)
  return math.ceil(hidden / width) * STEP_CYCLES[width]
end

--- Every width, the fastest first; of two that tie, the wider.
---@param hidden integer
---@return integer[]
local function ranked_widths(hidden)
  local widths = {}
  for i, width in ipairs(WIDTHS) do
    widths[i] = width
  end
  table.sort(widths, function(a, b)
    local lead = row_cycles(hidden, b) - row_cycles(hidden, a)
    return lead > 0 or (lead == 0 and a > b)
  end)
  return widths
end

--- What the spec gives, and the heuristic's choice for the rest. The spec itself keeps only what
--- its author wrote, so that a stored spec follows a better heuristic.
---@param spec tilemlp.Spec
---@return tilemlp.Kernel
function kernel.choose(spec)
  local given = spec.kernel or {}
  return { band = given.band or DEFAULT_BAND, width = given.width or ranked_widths(spec.hidden)[1] }
end

---@param a tilemlp.Kernel
---@param b tilemlp.Kernel
---@return boolean
function kernel.same(a, b)
  return a.band == b.band and a.width == b.width
end

--- What is worth timing: the defaults, the spec's own choice, and the defaults with one change.
---@param spec tilemlp.Spec
---@return tilemlp.Kernel[]
function kernel.candidates(spec)
  local widths, candidates = ranked_widths(spec.hidden), {}
  local function add(candidate)
    for _, other in ipairs(candidates) do
      if kernel.same(candidate, other) then
        return
      end
    end
    candidates[#candidates + 1] = candidate
  end
  add({ band = DEFAULT_BAND, width = widths[1] })
  add(kernel.choose(spec))
  for _, band in ipairs(OTHER_BANDS) do
    add({ band = band, width = widths[1] })
  end
  -- Cycles leave out how items fill the last wave, so a close runner-up may yet win.
  for _, width in ipairs({ widths[2], widths[3] }) do
    if row_cycles(spec.hidden, width) <= 1.15 * row_cycles(spec.hidden, widths[1]) then
      add({ band = DEFAULT_BAND, width = width })
    end
  end
  return candidates
end

--- What keeps a spec off the fused path on any card; templates/cuda/device.cuh has the last word.
---@param spec tilemlp.Spec
---@return string?
function kernel.why_not_fused(spec)
  if spec.dtype == "fp32" then
    return "its dtype is fp32; try --set dtype=bf16"
  end
  for _, size in ipairs({ "hidden", "intermediate" }) do
    if spec[size] % 8 ~= 0 then
      return "its " .. size .. " size is not a multiple of 8"
    end
  end
end

return kernel

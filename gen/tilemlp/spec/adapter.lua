-- Everything that a spec's reader knows about the keys `adapter` and `weights`.
local text = require("tilemlp.text")
local values = require("tilemlp.spec.values")

---@class tilemlp.Adapter as written
---@field rank integer|table<string, integer>
---@field on? string[]
---@field dtype? string

local adapter = {}

local MAX_RANK = 256

--- The weights that may have an adapter, in the order of tilemlp_param.
adapter.WEIGHTS = { "gate", "up", "gate_up", "down" }

local aliases = {}
adapter.rank_fields = {}
adapter.read_rank = values.count(MAX_RANK)
for i, name in ipairs(adapter.WEIGHTS) do
  aliases[name .. "_proj"] = name
  adapter.rank_fields[i] = { name = name, read = adapter.read_rank, mistaken = { name .. "_proj" } }
end
local read_weight = values.choice(adapter.WEIGHTS, aliases)

adapter.read_weights = values.choice({ "dtype", "nf4" })

---@type tilemlp.Reader
function adapter.read(value)
  if value == false or values.fold(value) == "none" then
    return nil
  end
  return values.expected("a table such as { rank = 16 }", value)
end

--- A list of names, or one string with commas between them.
---@type tilemlp.Reader
function adapter.read_on(value)
  local given = type(value) == "table" and value or {}
  for word in (type(value) == "string" and value or ""):gmatch("[^%s,]+") do
    given[#given + 1] = word
  end
  local named, names = {}, {}
  for index, word in pairs(given) do
    if type(index) ~= "number" then
      return values.expected('a list such as { "gate", "up" }', value)
    end
    local name, problem = read_weight(word)
    if not name then
      return nil, problem
    end
    named[name] = true
  end
  for _, name in ipairs(adapter.WEIGHTS) do
    names[#names + 1] = named[name] and name or nil
  end
  if not names[1] then
    return values.expected('a list with at least one name, such as { "gate", "up" }', value)
  end
  return names
end

--- The weights of a spec that have a product of their own.
---@param spec tilemlp.Spec
---@return string[]
local function weights_of(spec)
  if spec.layout ~= "separate" then
    return { "gate_up", "down" }
  end
  return spec.gated and not spec.ties.gate and { "gate", "up", "down" } or { "up", "down" }
end

--- The rank of each adapted weight, by its name.
---@param spec tilemlp.Spec
---@return table<string, integer>
function adapter.ranks(spec)
  local ranks, given = {}, spec.adapter
  if not given then
    return ranks
  elseif type(given.rank) == "table" then
    return given.rank --[[@as table]]
  end
  for _, name in ipairs(given.on or weights_of(spec)) do
    ranks[name] = given.rank
  end
  return ranks
end

--- Whether a half of a packed weight is a matrix that a product can read by itself.
---@param spec tilemlp.Spec
---@return boolean
function adapter.has_halves(spec)
  return spec.layout == "stacked"
    or (spec.layout == "interleaved" and spec.weight_order == "out_in" and not spec.bias)
end

--- Why a spec cannot have an adapter on a weight, if it cannot.
---@param spec tilemlp.Spec
---@param name string
---@return string?
local function obstacle(spec, name)
  local packed, is_half = spec.layout ~= "separate", name == "gate" or name == "up"
  if name == "gate_up" and not packed then
    return '"gate_up" needs a layout that packs the two; write "gate" and "up"'
  elseif name == "gate" and not spec.gated then
    return "there is no gate to adapt, because gated is false"
  elseif name == "gate" and spec.ties.gate then
    return 'the gate is tied to up, so an adapter on "up" serves both'
  elseif is_half and packed and adapter.ranks(spec).gate_up then
    return ('"%s" is a part of "gate_up", which has an adapter already'):format(name)
  elseif is_half and packed and not adapter.has_halves(spec) then
    return ('gate and up are one product in this layout; write "gate_up" for "%s"'):format(name)
  end
end

---@param spec tilemlp.Spec
---@param fail fun(key: string, message: string)
local function check_adapter(spec, fail)
  local given = assert(spec.adapter)
  if given.dtype and spec.dtype and given.dtype ~= spec.dtype and given.dtype ~= "fp32" then
    fail("adapter.dtype", ('expected "fp32" or the weights\' "%s"'):format(spec.dtype))
  end
  if not (given.rank and spec.layout and spec.ties and spec.gated ~= nil) then
    return
  end
  local names = text.sorted_keys(adapter.ranks(spec))
  local key = type(given.rank) == "table" and "adapter.rank" or "adapter.on"
  local sorted = {}
  for i, name in ipairs(given.on or names) do
    sorted[i] = name
  end
  table.sort(sorted)
  if not names[1] then
    fail(key, "expected a rank for at least one of " .. text.list(weights_of(spec), "and"))
  elseif table.concat(sorted, " ") ~= table.concat(names, " ") then
    fail("adapter.on", "it must name the weights that adapter.rank does, or be left out")
  end
  for _, name in ipairs(names) do
    local problem = obstacle(spec, name)
    if problem then
      fail(key, problem)
    end
  end
end

---@param spec tilemlp.Spec
---@param fail fun(key: string, message: string)
function adapter.rule(spec, fail)
  local is_nf4 = spec.weights == "nf4"
  if spec.adapter then
    check_adapter(spec, fail)
  end
  if spec.sharding == "tensor" and spec.adapter then
    fail("adapter", 'sharding = "tensor" would leave each rank a part of the factors\' gradients')
  end
  if spec.sharding == "tensor" and is_nf4 then
    fail("weights", 'sharding = "tensor" would cut through the blocks of "nf4"')
  end
  if is_nf4 and (spec.gather or "dtype") ~= "dtype" then
    fail("gather", '"nf4" weights are gathered as they are, in fewer bits than FP8')
  end
end

return adapter

-- From a decoded config.json to a spec's table, by the model's family. Text from a config is only
-- ever looked up, never copied into the spec.
local experts = require("tilemlp.import.experts")
local families = require("tilemlp.import.families")
local schema = require("tilemlp.spec.schema")
local text = require("tilemlp.text")
local values = require("tilemlp.spec.values")

--- Typed access to a config. A wrong value is recorded and reads as the default, so that one pass
--- finds them all.
---@class tilemlp.Config
---@field values table
---@field prefix string of its keys in messages
---@field family tilemlp.Family
---@field family_name string
---@field routed? boolean the layer is all of the routed experts
---@field notes string[] what a user should know about the reading
---@field problems string[]
---@field overridden table<string, any> the spec's keys that the user gives, and the config need not
---@field asked table<string, true> the keys that were looked up
---@field refused table<string, true> those whose value was wrong, which is said once
local Config = {}
Config.__index = Config

---@param note string
function Config:note(note)
  self.notes[#self.notes + 1] = note
end

---@param key string
---@param message string
function Config:fail(key, message)
  self.problems[#self.problems + 1] = self.prefix .. key .. ": " .. message
end

-- JSON has no word for these, so transformers writes { "__float__": "Infinity" }.
local SPECIAL_FLOATS = { Infinity = math.huge, ["-Infinity"] = -math.huge, NaN = 0 / 0 }

--- The first of `keys` that the config has. transformers takes some keys under several names.
---@param keys? string|string[]|false
---@return string?
function Config:find(keys)
  for _, key in ipairs(type(keys) == "table" and keys or { keys or nil }) do
    self.asked[key] = true
    if self.values[key] ~= nil then
      return key --[[@as string]]
    end
  end
end

---@param keys? string|string[]|false
---@param default any
---@param read tilemlp.Reader
---@return any
function Config:read(keys, default, read)
  local key = self:find(keys)
  if not key then
    return default
  end
  local given = self.values[key]
  local value, problem = read(type(given) == "table" and SPECIAL_FLOATS[given.__float__] or given)
  if not problem then
    return value
  elseif not self.refused[key] then
    local kind = type(given) == "table" and given[1] ~= nil and "a list" or "an object"
    self:fail(key, (problem:gsub("got a table", "got " .. kind)))
    self.refused[key] = true
  end
  return default
end

---@param kind string
---@return tilemlp.Reader
local function of_type(kind)
  return function(value)
    if type(value) ~= kind or value ~= value then
      return values.expected(kind == "table" and "a list" or "a " .. kind, value)
    end
    return value
  end
end

---@return number
function Config:number(key, default)
  return self:read(key, default, of_type("number"))
end

---@return string
function Config:word(key, default)
  return self:read(key, default, of_type("string"))
end

---@return any[]
function Config:list(key)
  return self:read(key, {}, of_type("table"))
end

---@return boolean
function Config:boolean(key, default)
  return self:read(key, default, values.boolean)
end

---@return string
function Config:activation(key, default)
  return self:read(not self.overridden.activation and key, default, schema.read_activation)
end

--- Some models list a width for each layer, but a spec has one.
---@param spec_key "hidden"|"intermediate"
---@return tilemlp.Reader
local function width_reader(spec_key)
  return function(value)
    if type(value) ~= "table" or value[1] == nil then
      return schema.read_width(value)
    end
    for _, other in ipairs(value) do
      if other ~= value[1] then
        local advice = "is a list, with different widths for different layers, such as %s and %s; "
          .. "a spec has one, so choose it with --set %s=N"
        return nil, advice:format(text.describe(value[1]), text.describe(other), spec_key)
      end
    end
    return schema.read_width(value[1])
  end
end

--- transformers omits a size only from a nested config, and only if it is the default. A size
--- that is missing elsewhere means a broken file.
---@param keys string|string[] alternatives, with the usual one last
---@param default? integer
function Config:assume(keys, default)
  local usual = type(keys) == "table" and keys[#keys] or keys --[[@as string]]
  if self.prefix == "" or not default then
    self:fail(usual, "missing; expected a whole number")
  else
    self:note(("%s%s is not given; its default is %d."):format(self.prefix, usual, default))
  end
end

---@param spec_key "hidden"|"intermediate"
---@param keys string|string[]
---@param default integer
---@return integer
function Config:size(spec_key, keys, default)
  if self.overridden[spec_key] and spec_key == "intermediate" then
    return default
  elseif self:find(keys) then
    return self:read(keys, default, width_reader(spec_key))
  end
  self:assume(keys, default)
  return default
end

--- `per_layer_config` may give single layers other values for any key.
function Config:refuse_varying_layers()
  local layers, varied = self:list("per_layer_config"), {}
  for _, changes in pairs(layers) do
    for key, value in pairs(type(changes) == "table" and changes or {}) do
      varied[key] = varied[key] or (self.asked[key] and value ~= self.values[key]) or nil
    end
  end
  for _, key in ipairs(text.sorted_keys(varied)) do
    local advice = "a spec has one value, so remove per_layer_config and use --set for each layer"
    self:fail("per_layer_config", "gives some layers another " .. key .. "; " .. advice)
  end
end

--- The family's own fields, or an expert's where those are asked for or there is no dense MLP.
---@return tilemlp.Family
function Config:choose_mlp()
  local family = self.family
  if not self.routed then
    if not family.has_dense then
      return family
    elseif family.has_dense(self) then
      self:note("A mixture of experts: this is the MLP of its dense layers.")
      return family
    end
    self:note("A mixture of experts with no dense layer: this is one routed expert.")
  end
  return setmetatable({}, {
    __index = function(_, field)
      local own = (family.expert or {})[field]
      if own == nil then
        return family[field]
      end
      return own
    end,
  })
end

---@return table
function Config:to_spec()
  local mlp = self:choose_mlp()
  local spec = {
    hidden = self:size("hidden", mlp.hidden_key, mlp.hidden),
    activation = self:activation(mlp.activation_key, mlp.activation),
    gated = mlp.gated,
    bias = self:boolean(mlp.bias_key, mlp.bias),
    layout = mlp.layout,
    weight_order = mlp.weight_order,
  }
  spec.intermediate = 4 * spec.hidden
  if mlp.intermediate or self:find(mlp.intermediate_key) then
    local default = mlp.intermediate or spec.intermediate
    spec.intermediate = self:size("intermediate", mlp.intermediate_key, default)
  end
  if mlp.adjust then
    mlp.adjust(spec, self)
  end
  if self.routed then
    experts.add(spec, self)
  end
  if self:number(mlp.dropout_key, 0) > 0 then
    self:note("The model has dropout inside its MLP, which this layer leaves out.")
  end
  self:refuse_varying_layers()
  return spec
end

--- The type that the checkpoint is stored in, where a spec can have it.
---@param config table
---@return string?
local function stored_dtype(config)
  return (schema.read_dtype(config.dtype or config.torch_dtype))
end

--- The note for a checkpoint whose weights are quantised, if they are.
---@param config table
---@param routed? boolean experts cannot be in NF4
---@return string?
local function quantization_note(config, routed)
  local settings = config.quantization_config or config.compression_config
  local method = type(settings) == "table" and settings.quant_method
  local named = type(method) == "string" and " (" .. text.describe(method) .. ")" or ""
  local is_nf4 = method and settings.load_in_4bit and settings.bnb_4bit_quant_type == "nf4"
  local advice = is_nf4 and not routed and 'To read its NF4 weights in place, add weights = "nf4".'
    or "This layer takes plain weights in its dtype, so dequantise them first."
  return settings and "The checkpoint has a quantization_config" .. named .. ". " .. advice
end

local BLANK_SPEC = [[
Write a spec from the model's code instead:

return {
  name = "%s",
  hidden = ?, -- the width of the layer's input and output%s
  intermediate = ?, -- the width of the activation%s
  activation = ?, -- "silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", or a function
  gated = ?, -- true for down(f(gate(x)) * up(x)); false for down(f(up(x)))
  bias = ?, -- true or false
}]]

---@param config table
---@param key string
---@return string
local function refuse_unknown(config, key)
  local function hint(size_key)
    local size = schema.read_width(config[size_key])
    return size and ("; %s is %d"):format(size_key, size) or ""
  end
  local model_type = config.model_type
  local named = type(model_type) == "string"
  local cause = named and text.describe(model_type) .. " is not a family that tilemlp knows"
    or "expected the name of a family, got " .. text.describe(model_type)
  local name = schema.to_name(named and model_type or "my_mlp")
  local blank = BLANK_SPEC:format(name, hint("hidden_size"), hint("intermediate_size"))
  return key .. ": " .. cause .. ". " .. blank
end

---@param document table a config.json, with nulls left out
---@param overridden? table<string, any> the spec's keys that the caller will replace
---@param routed? boolean take the routed experts, and not the dense MLP
---@return table? spec as a user would write it, not yet checked
---@return string[] remarks notes on the spec, or the problems if there is none
return function(document, overridden, routed)
  local model_type, section, prefix = document.model_type, document, ""
  local text_type = families.multimodal[model_type]
  if text_type and type(document.text_config) == "table" then
    section, prefix = document.text_config, "text_config."
  end
  local own_type = section.model_type
  local family_name = families.multimodal[own_type] or own_type or text_type
  local family = families.text[family_name]
  if not family then
    return nil, { refuse_unknown(section, prefix .. "model_type") }
  end

  local config = { values = section, prefix = prefix, family = family, notes = {}, problems = {} }
  config.overridden, config.asked, config.refused = overridden or {}, {}, {}
  config.family_name, config.routed = family_name, routed
  setmetatable(config, Config)
  if routed and not experts.exist(config) then
    return nil, { ("--experts: this %s model has no routed experts"):format(family_name) }
  end
  if text_type then
    config:note("A multimodal model: this is the MLP of its language model.")
  end
  local spec = config:to_spec()
  if #config.problems > 0 then
    return nil, config.problems
  end
  config.notes[#config.notes + 1] = quantization_note(section, routed)
    or quantization_note(document, routed)
  spec.name, spec.dtype =
    schema.to_name(model_type), stored_dtype(section) or stored_dtype(document)
  return spec, config.notes
end

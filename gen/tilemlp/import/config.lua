-- From a decoded config.json to a spec's table, by the model's family. Text from a config is only
-- ever looked up, never copied into the spec.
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
---@field notes string[] what a user should know about the reading
---@field problems string[]
---@field has_own_activation? boolean the user gives one, so the config's need not be known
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

---@param key? string|false
---@param default any
---@param read tilemlp.Reader
---@return any
function Config:read(key, default, read)
  if not key or self.values[key] == nil then
    return default
  end
  local value, problem = read(self.values[key])
  if problem then
    self:fail(key, problem)
    return default
  end
  return value
end

---@param kind string
---@return tilemlp.Reader
local function of_type(kind)
  return function(value)
    if type(value) ~= kind then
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
  return self:read(not self.has_own_activation and key, default, schema.read_activation)
end

--- transformers omits a size only from a nested config, and only if it is the default. A size
--- that is missing elsewhere means a broken file.
---@param keys string|string[] alternatives
---@param default integer
---@return integer
function Config:size(keys, default)
  if type(keys) == "string" then
    keys = { keys }
  end
  for _, key in ipairs(keys) do
    if self.values[key] ~= nil then
      return self:read(key, default, schema.read_width)
    end
  end
  if self.prefix == "" then
    self:fail(keys[1], "missing; expected a whole number")
  end
  self:note(("%s%s is not given; its default is %d."):format(self.prefix, keys[1], default))
  return default
end

--- The family's own fields, or an expert's where the model has no dense MLP.
---@return tilemlp.Family
function Config:choose_mlp()
  local family = self.family
  if not family.has_dense then
    return family
  elseif family.has_dense(self) then
    self:note("A mixture of experts: this is the MLP of its dense layers.")
    return family
  end
  self:note("A mixture of experts with no dense layer: this is one routed expert.")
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
    hidden = self:size(mlp.hidden_key, mlp.hidden),
    activation = self:activation(mlp.activation_key, mlp.activation),
    gated = mlp.gated,
    bias = self:boolean(mlp.bias_key, mlp.bias),
    layout = mlp.layout,
    weight_order = mlp.weight_order,
  }
  spec.intermediate = mlp.intermediate and self:size(mlp.intermediate_key, mlp.intermediate)
    or self:read(mlp.intermediate_key, 4 * spec.hidden, schema.read_width)
  if mlp.adjust then
    mlp.adjust(spec, self)
  end
  if self:number(mlp.dropout_key, 0) > 0 then
    self:note("The model has dropout inside its MLP, which this layer leaves out.")
  end
  return spec
end

--- The type that the checkpoint is stored in, where a spec can have it.
---@param config table
---@return string?
local function stored_dtype(config)
  return (schema.read_dtype(config.dtype or config.torch_dtype))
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
---@param has_own_activation? boolean the caller will replace the spec's activation
---@return table? spec as a user would write it, not yet checked
---@return string[] remarks notes on the spec, or the problems if there is none
return function(document, has_own_activation)
  local model_type, section, prefix = document.model_type, document, ""
  local text_type = families.multimodal[model_type]
  if text_type and type(document.text_config) == "table" then
    section, prefix = document.text_config, "text_config."
  end
  local own_type = section.model_type
  local family = families.text[families.multimodal[own_type] or own_type or text_type]
  if not family then
    return nil, { refuse_unknown(section, prefix .. "model_type") }
  end

  local config = { values = section, prefix = prefix, family = family, notes = {}, problems = {} }
  config.has_own_activation = has_own_activation
  setmetatable(config, Config)
  if text_type then
    config:note("A multimodal model: this is the MLP of its language model.")
  end
  local spec = config:to_spec()
  if #config.problems > 0 then
    return nil, config.problems
  end
  spec.name, spec.dtype =
    schema.to_name(model_type), stored_dtype(section) or stored_dtype(document)
  return spec, config.notes
end

-- A config's routed experts as one layer, for --experts.
local experts_key = require("tilemlp.spec.experts")

local COUNT_KEYS = { "num_local_experts", "n_routed_experts", "num_experts" }
local TOP_K_KEYS = { "top_k_experts", "num_experts_per_tok" }

--- By family: the count and the top_k that transformers assumes, where it has a default.
---@type table<string, integer[]>
local DEFAULTS = {
  deepseek_v2 = { 64 },
  deepseek_v3 = { 256, 8 },
  gemma4_text = {},
  glm4_moe = { 128, 8 },
  gpt_oss = { 128, 4 },
  granitemoe = { 8, 2 },
  jamba = { 16, 2 },
  llama4_text = { 16, 1 },
  minimax_m2 = { 256, 8 },
  mixtral = { 8, 2 },
  nemotron_h = { 8, 2 },
  olmoe = { 64, 8 },
  phimoe = { 16, 2 },
  qwen2_moe = { 60, 4 },
  qwen3_5_moe_text = { 256, 8 },
  qwen3_moe = { 128, 8 },
  qwen3_next = { 512, 10 },
  qwen3_vl_moe_text = { 60, 4 },
}

local experts = {}

--- Whether the model has routed experts at all.
---@param config tilemlp.Config
---@return boolean
function experts.exist(config)
  local name = config.family_name
  if name == "gemma4_text" then
    return config:boolean("enable_moe_block", false)
  elseif name == "nemotron_h" then
    local kinds = config:list({ "layer_types", "layers_block_type" })
    for _, kind in ipairs(kinds) do
      if kind == "moe" then
        return true
      end
    end
    return #kinds == 0 and config:word("hybrid_override_pattern", "E"):find("E") ~= nil
  end
  return DEFAULTS[name] ~= nil and config:number(COUNT_KEYS, 2) > (name == "jamba" and 1 or 0)
end

--- A number past its limit may yet be replaced by --set, and is checked after that.
---@param config tilemlp.Config
---@param keys string[]
---@param default? integer
---@param read tilemlp.Reader
---@return number?
local function read_number(config, keys, default, read)
  if config:find(keys) then
    return config.overridden.experts and config:number(keys, 1) or config:read(keys, 1, read)
  elseif not config.overridden.experts then
    config:assume(keys, default)
  end
  return default
end

--- Turns the spec of one expert into that of all.
---@param spec table
---@param config tilemlp.Config
function experts.add(spec, config)
  local defaults = DEFAULTS[config.family_name]
  spec.experts = {
    count = read_number(config, COUNT_KEYS, defaults[1], experts_key.read_count),
    top_k = read_number(config, TOP_K_KEYS, defaults[2], experts_key.read_top_k),
  }
  config:note("These are the routed experts, without the router or any shared expert.")
  if spec.gated and not spec.layout then
    spec.layout = "stacked"
    config:note("Gate and up are stacked, as transformers 5 holds them in gate_up_proj.")
  end
  if config.family_name ~= "llama4_text" then
    return
  elseif spec.experts.top_k == 1 then
    config:note("Llama 4 weights an expert's input: scale x yourself, and pass weights of 1.")
  else
    config:fail("num_experts_per_tok", "Llama 4 weights an expert's input, so only 1 can be done")
  end
end

return experts

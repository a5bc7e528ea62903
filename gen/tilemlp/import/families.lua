-- What each Hugging Face `model_type` builds. Gating and bias are mostly fixed by the architecture
-- and absent from its config, so they cannot be inferred: a new family takes a line here.
local f = require("tilemlp.expression.trace").functions

local LARGEST_FLOAT = 3.4e38

--- Each `_key` names the config's key for the field before it, which then is its default. Of a list
--- of keys, the first that the config has counts.
---@class tilemlp.Family
---@field hidden? integer
---@field hidden_key string|string[]
---@field intermediate? integer without a default, four times hidden
---@field intermediate_key? string
---@field activation string|function
---@field activation_key? string
---@field bias boolean
---@field bias_key? string
---@field gated boolean
---@field layout? string
---@field weight_order? string
---@field leading_dense? integer the default of first_k_dense_replace
---@field experts_key? string|string[] of how many experts there are
---@field feed_forward_proj? string its default
---@field dropout_key? string of a dropout inside the MLP
---@field has_dense? fun(config: tilemlp.Config): boolean only for a mixture of experts
---@field expert? table the fields that differ for an expert
---@field adjust? fun(spec: table, config: tilemlp.Config) whatever else the config decides

---@param base table
---@param changes? table
---@return tilemlp.Family
local function variant(base, changes)
  return setmetatable(changes or {}, { __index = base })
end

--- A family like `base`, with the sizes that transformers assumes where a config omits them.
---@param base table
---@param hidden integer
---@param intermediate? integer
---@param changes? table
---@return tilemlp.Family
local function like(base, hidden, intermediate, changes)
  local family = variant(base, changes)
  family.hidden, family.intermediate = hidden, intermediate
  return family
end

local function never()
  return false
end

---@param config tilemlp.Config
local function has_leading_dense_layers(config)
  return config:number("first_k_dense_replace", config.family.leading_dense) > 0
end

---@param config tilemlp.Config
local function has_qwen_dense_layers(config)
  return config:number("decoder_sparse_step", 1) > 1
    or #config:list("mlp_only_layers") > 0
    or config:number(config.family.experts_key, 1) == 0
end

---@param config tilemlp.Config
local function has_jamba_dense_layers(config)
  return config:number("expert_layer_period", 2) > 1 or config:number("num_experts", 16) <= 1
end

---@param config tilemlp.Config
local function has_llama4_dense_layers(config)
  if config:find("moe_layers") then
    return #config:list("moe_layers") < config:number("num_hidden_layers", 48)
  end
  return config:number("interleave_moe_layer_step", 1) > 1
end

---@param config tilemlp.Config
local function has_nemotron_dense_layers(config)
  local kinds, expert_layers = config:list({ "layer_types", "layers_block_type" }), false
  local pattern = #kinds == 0 and config:word("hybrid_override_pattern", "") or ""
  for _, kind in ipairs(kinds) do
    pattern, expert_layers =
      pattern .. (kind == "mlp" and "-" or ""), expert_layers or kind == "moe"
  end
  return pattern:find("-", 1, true) ~= nil or not (expert_layers or pattern:find("E"))
end

-- The first Gemma configs say "gelu", but the models were trained with the tanh form.
local function adjust_gemma(spec, config)
  if spec.activation == "gelu" then
    spec.activation = "gelu_tanh"
    config:note('Gemma means the tanh form by "gelu".')
  end
  local older = config:activation("hidden_activation", spec.activation)
  if (older == "gelu" and "gelu_tanh" or older) ~= spec.activation then
    local cause =
      "differs from hidden_act, and which of them counts depends on transformers' version"
    config:fail("hidden_activation", cause .. "; choose with --set activation=NAME")
  end
end

local function adjust_bloom(_, config)
  if config:boolean("slow_but_exact", false) and config:number("pretraining_tp", 1) > 1 then
    local cause = "with pretraining_tp above 1 the model drops down's bias, and a spec cannot"
    config:fail("slow_but_exact", cause .. "; set it to false")
  end
end

local function adjust_bart(spec, config)
  if config:number("encoder_ffn_dim", spec.intermediate) ~= spec.intermediate then
    config:note("This is the decoder's MLP. The encoder's has another width, encoder_ffn_dim.")
  end
end

local function adjust_gemma4(_, config)
  if config:boolean("use_double_wide_mlp", false) then
    config:note(
      "The layers that share a KV cache are twice as wide: give them a spec of their own."
    )
  end
  if config:boolean("enable_moe_block", false) then
    config:note("Each layer has experts too: this is the dense MLP beside them.")
  end
end

local function adjust_t5(spec, config)
  local kind = config:word("feed_forward_proj", config.family.feed_forward_proj)
  local name = kind == "gated-gelu" and "gelu_new" or kind:gsub("^gated%-", "")
  spec.gated = config:boolean("is_gated_act", kind:find("^gated%-") ~= nil)
  spec.activation = config:activation("dense_act_fn", name)
end

-- MPT's own code, which a config names under auto_map, reads keys that transformers' ignores.
local function adjust_mpt(spec, config)
  local ratio, bias = config:number("expansion_ratio", 4), not config:boolean("no_bias", true)
  local ffn = config:list("ffn_config")
  if (ffn.ffn_type or "mptmlp") ~= "mptmlp" or ffn.ffn_hidden_size or ffn.ffn_act_fn then
    config:fail("ffn_config", "changes the MLP in ways that tilemlp does not read; write a spec")
  elseif (ratio ~= 4 or bias) and not config:find("auto_map") then
    local cause = "MPT's own code reads this key and transformers ignores it"
    local advice = "; remove it, and give what you mean with --set"
    config:fail(bias and "no_bias" or "expansion_ratio", cause .. advice)
  end
  spec.intermediate, spec.bias = math.floor(math.min(spec.hidden * ratio, 2 ^ 53)), bias
end

local function adjust_nemotron_expert(spec, config)
  spec.hidden = config:number("moe_latent_size", spec.hidden)
end

local function adjust_falcon_h1(spec, config)
  local multipliers, activation = config:list("mlp_multipliers"), f[spec.activation]
  if #multipliers == 0 then
    return
  elseif #multipliers ~= 2 or type(multipliers[1]) ~= "number" then
    return config:fail("mlp_multipliers", "expected two numbers, for the gate and the output")
  elseif multipliers[1] ~= 1 then
    spec.activation = function(gate, up)
      return activation(multipliers[1] * gate) * up
    end
  end
  spec.output_scale = multipliers[2]
end

local function adjust_gpt_oss(spec, config)
  local limit, alpha = config:number("swiglu_limit", 7), config:number("swiglu_alpha", 1.702)
  if limit <= 0 then
    return config:fail("swiglu_limit", "expected a number above 0, or Infinity for no limit")
  end
  spec.activation = function(gate, up)
    if limit < LARGEST_FLOAT then
      gate, up = f.min(gate, limit), f.clamp(up, -limit, limit)
    end
    return (up + 1) * (alpha == 1.702 and f.quick_gelu(gate) or gate * f.sigmoid(alpha * gate))
  end
end

-- stylua: ignore start
local D_MODEL = { "hidden_size", "d_model" }
local LLAMA = {
  hidden_key = "hidden_size", intermediate_key = "intermediate_size",
  activation = "silu", activation_key = "hidden_act", gated = true, bias = false,
}
local LLAMA_BIAS = variant(LLAMA, { bias_key = "mlp_bias" })
local STACKED = variant(LLAMA, { layout = "stacked" })
local GEMMA = variant(LLAMA, { activation = "gelu_tanh", activation_key = "hidden_activation" })
local NEMOTRON = variant(LLAMA_BIAS, { activation = "relu2", gated = false })
local BERT = variant(LLAMA, { activation = "gelu", gated = false, bias = true })
local GPT = variant(BERT, {
  hidden_key = { "hidden_size", "n_embd" }, intermediate_key = "n_inner",
  activation = "gelu_tanh", activation_key = "activation_function",
})
local BART = variant(BERT, {
  hidden_key = D_MODEL, intermediate_key = "decoder_ffn_dim", adjust = adjust_bart,
  activation_key = "activation_function", dropout_key = "activation_dropout",
})
local T5 = {
  hidden_key = D_MODEL, intermediate_key = "d_ff", activation = "relu", bias = false,
  feed_forward_proj = "gated-gelu", dropout_key = "dropout_rate", adjust = adjust_t5,
}
local MIXTRAL = variant(LLAMA, { has_dense = never })
local QWEN_MOE = variant(LLAMA, { has_dense = has_qwen_dense_layers, experts_key = "num_experts" })
local QWEN3_MOE = variant(QWEN_MOE, { experts_key = { "num_local_experts", "num_experts" } })
local DEEPSEEK = variant(LLAMA, { has_dense = has_leading_dense_layers })

--- The fields of an expert, whose width has a key of its own.
local function expert(intermediate, changes)
  changes = changes or {}
  changes.intermediate = intermediate
  changes.intermediate_key = changes.intermediate_key or "moe_intermediate_size"
  return changes
end

local families = {}

---@type table<string, tilemlp.Family>
families.text = {
  arcee = like(NEMOTRON, 2560, 18432),
  bart = like(BART, 1024, 4096),
  bert = like(BERT, 768, 3072),
  bloom = like(GPT, 64, nil, {
    hidden_key = { "n_embed", "hidden_size" }, intermediate_key = false, activation_key = false,
    adjust = adjust_bloom,
  }),
  codegen = like(GPT, 4096),
  cohere = like(LLAMA, 8192, 22528),
  cohere2 = like(LLAMA, 8192, 22528),
  ["deberta-v2"] = like(BERT, 1536, 6144),
  deepseek_v2 = like(DEEPSEEK, 4096, 11008, {
    bias_key = "mlp_bias", leading_dense = 0, expert = expert(1407, { bias_key = false }),
  }),
  deepseek_v3 = like(DEEPSEEK, 7168, 18432, { leading_dense = 3, expert = expert(2048) }),
  distilbert = like(BERT, 768, 3072, {
    hidden_key = { "hidden_size", "dim" }, intermediate_key = "hidden_dim",
    activation_key = "activation",
  }),
  electra = like(BERT, 256, 1024),
  ernie4_5 = like(LLAMA, 1024, 3072, { bias_key = "use_bias" }),
  exaone4 = like(LLAMA, 4096, 16384),
  falcon = like(BERT, 4544, nil, {
    hidden_key = { "n_embed", "hidden_size" }, intermediate_key = "ffn_hidden_size",
    activation_key = "activation", bias = false, bias_key = "bias",
  }),
  falcon_h1 = like(LLAMA_BIAS, 4096, 14336, { adjust = adjust_falcon_h1 }),
  gemma = like(GEMMA, 3072, 24576, { activation_key = "hidden_act", adjust = adjust_gemma }),
  gemma2 = like(GEMMA, 2304, 9216),
  gemma3_text = like(GEMMA, 2304, 9216),
  gemma4_text = like(GEMMA, 2304, 9216, {
    adjust = adjust_gemma4, expert = expert(704, { adjust = false }),
  }),
  glm = like(STACKED, 4096, 13696),
  glm4 = like(STACKED, 4096, 13696),
  glm4_moe = like(DEEPSEEK, 4096, 10944, { leading_dense = 1, expert = expert(1408) }),
  gpt2 = like(GPT, 768, nil, { weight_order = "in_out" }),
  gpt_bigcode = like(GPT, 768),
  gpt_neo = like(GPT, 2048, nil, {
    hidden_key = "hidden_size", intermediate_key = "intermediate_size",
  }),
  gpt_neox = like(BERT, 6144, 24576),
  gpt_oss = like(MIXTRAL, 2880, 2880, {
    bias = true, layout = "interleaved", weight_order = "in_out",
    activation_key = false, adjust = adjust_gpt_oss,
  }),
  gptj = like(GPT, 4096),
  granite = like(LLAMA_BIAS, 4096, 11008),
  granitemoe = like(MIXTRAL, 4096, 11008, { layout = "stacked" }),
  helium = like(LLAMA_BIAS, 2560, 7040),
  hunyuan_v1_dense = like(LLAMA, 4096, 11008),
  jamba = like(LLAMA, 4096, 14336, { has_dense = has_jamba_dense_layers }),
  llama = like(LLAMA_BIAS, 4096, 11008),
  llama4_text = like(LLAMA, 5120, 16384, {
    intermediate_key = "intermediate_size_mlp", has_dense = has_llama4_dense_layers,
    expert = expert(8192, {
      intermediate_key = "intermediate_size", layout = "stacked", weight_order = "in_out",
    }),
  }),
  mbart = like(BART, 1024, 4096),
  minimax_m2 = like(MIXTRAL, 3072, 1536),
  ministral = like(LLAMA, 4096, 14336),
  ministral3 = like(LLAMA, 4096, 14336),
  mistral = like(LLAMA, 4096, 14336),
  mixtral = like(MIXTRAL, 4096, 14336),
  mllama_text_model = like(LLAMA, 4096, 14336),
  modernbert = like(STACKED, 768, 1152, {
    activation = "gelu", activation_key = "hidden_activation",
    bias_key = "mlp_bias", dropout_key = "mlp_dropout",
  }),
  mpt = like(BERT, 2048, nil, {
    hidden_key = D_MODEL, intermediate_key = false, activation_key = false, adjust = adjust_mpt,
  }),
  mt5 = like(T5, 512, 1024),
  nemotron = like(NEMOTRON, 6144, 24576),
  nemotron_h = like(NEMOTRON, 4096, 21504, {
    activation_key = "mlp_hidden_act", has_dense = has_nemotron_dense_layers,
    expert = expert(7688, { bias_key = false, adjust = adjust_nemotron_expert }),
  }),
  olmo = like(LLAMA, 4096, 11008),
  olmo2 = like(LLAMA, 4096, 11008),
  olmo3 = like(LLAMA, 4096, 11008),
  olmoe = like(MIXTRAL, 2048, 2048),
  opt = like(BART, 768, 3072, {
    hidden_key = "hidden_size", intermediate_key = "ffn_dim",
    activation = "relu", bias_key = "enable_bias", dropout_key = false, adjust = false,
  }),
  persimmon = like(BERT, 4096, 16384, { activation = "relu2" }),
  phi = like(BERT, 2048, 8192, { activation = "gelu_tanh" }),
  phi3 = like(STACKED, 3072, 8192),
  phimoe = like(MIXTRAL, 4096, 6400),
  qwen2 = like(LLAMA, 4096, 22016),
  qwen2_5_vl_text = like(LLAMA, 8192, 29568),
  qwen2_moe = like(QWEN_MOE, 2048, 5632, { expert = expert(1408) }),
  qwen2_vl_text = like(LLAMA, 8192, 29568),
  qwen3 = like(LLAMA, 4096, 22016),
  qwen3_5_moe_text = like(MIXTRAL, 2048, nil, { expert = expert(512) }),
  qwen3_5_text = like(LLAMA, 4096, 12288),
  qwen3_moe = like(QWEN3_MOE, 2048, 6144, { expert = expert(768) }),
  qwen3_next = like(QWEN_MOE, 2048, 5632, { expert = expert(512) }),
  qwen3_vl_moe_text = like(QWEN3_MOE, 2048, 5632, {
    expert = expert(1408, { layout = "stacked", weight_order = "in_out" }),
  }),
  qwen3_vl_text = like(LLAMA, 4096, 22016),
  roberta = like(BERT, 768, 3072),
  seed_oss = like(LLAMA_BIAS, 4096, 27648),
  smollm3 = like(LLAMA_BIAS, 2048, 11008),
  stablelm = like(LLAMA, 2560, 6912),
  starcoder2 = like(BERT, 3072, 12288, { activation = "gelu_tanh", bias_key = "use_bias" }),
  t5 = like(T5, 512, 2048, { feed_forward_proj = "relu" }),
  umt5 = like(T5, 512, 1024),
  vit = like(BERT, 768, 3072),
  whisper = like(BART, 384, 1536),
  ["xlm-roberta"] = like(BERT, 768, 3072),
}
-- stylua: ignore end

--- Models that keep a language model under `text_config`, and its family where that names none.
---@type table<string, string>
families.multimodal = {
  aya_vision = "cohere2",
  gemma3 = "gemma3_text",
  gemma4 = "gemma4_text",
  idefics2 = "mistral",
  idefics3 = "llama",
  internvl = "qwen2",
  llama4 = "llama4_text",
  llava = "llama",
  llava_next = "llama",
  llava_onevision = "qwen2",
  mistral3 = "mistral",
  mllama = "mllama_text_model",
  paligemma = "gemma",
  qwen2_5_vl = "qwen2_5_vl_text",
  qwen2_vl = "qwen2_vl_text",
  qwen3_5 = "qwen3_5_text",
  qwen3_5_moe = "qwen3_5_moe_text",
  qwen3_vl = "qwen3_vl_text",
  qwen3_vl_moe = "qwen3_vl_moe_text",
  smolvlm = "llama",
}

return families

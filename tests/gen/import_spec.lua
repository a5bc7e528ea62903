local support = require("tests.gen.support")

local families = require("tilemlp.import.families")
local import = require("tilemlp.import.config")
local tilemlp = require("tilemlp")

local SIZES = '"hidden_size": 64, "intermediate_size": 96'

describe("a config.json", function()
  local scratch
  setup(function()
    scratch = support.scratch()
  end)
  teardown(function()
    scratch:remove()
  end)

  local function write(model_type, keys)
    scratch:write("config.json", ('{"model_type": "%s", %s}'):format(model_type, keys))
  end

  -- stylua: ignore
  for _, case in ipairs({
    { "llama", SIZES .. ', "mlp_bias": true, "torch_dtype": "float16"',
      { hidden = 64, intermediate = 96, activation = "silu", bias = true, dtype = "fp16" } },
    { "mistral", SIZES .. ', "mlp_bias": true', { bias = false, gated = true, dtype = "bf16" } },
    { "gemma", SIZES .. ', "hidden_act": "gelu"', { activation = "gelu_tanh" } },
    { "gemma2", SIZES, { activation = "gelu_tanh" } },
    { "phi", SIZES, { gated = false, bias = true, activation = "gelu_tanh" } },
    { "phi3", SIZES, { layout = "stacked" } },
    { "gpt2", '"n_embd": 64, "n_inner": null', { intermediate = 256, weight_order = "in_out" } },
    { "bloom", '"n_embed": 64, "n_inner": 7', { intermediate = 256, weight_order = "out_in" } },
    { "t5", '"d_model": 8, "d_ff": 9', { gated = false, activation = "relu" } },
    { "t5", '"d_model": 8, "d_ff": 9, "feed_forward_proj": "gated-gelu"',
      { gated = true, activation = "gelu_tanh" } },
    { "nemotron_h", SIZES .. ', "time_step_limit": [0.0, Infinity]',
      { gated = false, activation = "relu2" } },
    { "qwen3_moe", SIZES .. ', "moe_intermediate_size": 8', { intermediate = 8 } },
    { "qwen3_moe", SIZES .. ', "mlp_only_layers": [0]', { intermediate = 96 } },
    { "deepseek_v3", SIZES .. ', "moe_intermediate_size": 8', { intermediate = 96 } },
    { "deepseek_v3", SIZES .. ', "moe_intermediate_size": 8, "first_k_dense_replace": 0',
      { intermediate = 8 } },
    { "llava", '"text_config": {"model_type": "llama"}, "vision_config": {' .. SIZES .. "}",
      { hidden = 4096, intermediate = 11008 } },
    { "qwen2_vl", SIZES, { hidden = 64 } },
    { "falcon_h1", SIZES .. ', "mlp_multipliers": [0.5, 0.25]',
      { activation = "custom", output_scale = 0.25 } },
    { "gpt_oss", SIZES, { activation = "custom", layout = "interleaved", bias = true } },
  }) do
    it("reads " .. case[1] .. " with " .. case[2], function()
      write(case[1], case[2])
      local spec = scratch:explain("config.json")
      for key, expected in pairs(case[3]) do
        assert.equal(expected, spec[key], key)
      end
    end)
  end

  it("gives a valid spec for every family's defaults", function()
    for model_type in pairs(families.text) do
      local given = import({ model_type = "llava", text_config = { model_type = model_type } })
      assert(tilemlp.load(given))
    end
    for _, text_type in pairs(families.multimodal) do
      assert.is_table(families.text[text_type])
    end
  end)

  it("imports as a spec that makes the same bundle, and says which MLP it took", function()
    write("gpt_oss", SIZES .. ', "swiglu_limit": 5.0')
    scratch:succeeds("tilemlp import . > imported.lua")
    support.contains(scratch:read("imported.lua"), "one routed expert", "min(gate, 5)")
    scratch:succeeds("tilemlp generate config.json -o bundle --target cpu")
    scratch:succeeds("tilemlp generate imported.lua -o bundle --check")
  end)

  -- stylua: ignore
  for _, case in ipairs({
    { "qwen3_moe", '"num_experts": 16, "moe_intermediate_size": 8, "mlp_only_layers": [0]',
      { intermediate = 8, layout = "stacked" } },
    { "deepseek_v3", '"n_routed_experts": 16, "moe_intermediate_size": 8', { intermediate = 8 } },
    { "mixtral", '"num_local_experts": 16', { intermediate = 96, layout = "stacked" } },
    { "gpt_oss", '"num_local_experts": 16', { layout = "interleaved", bias = true } },
    { "nemotron_h", '"n_routed_experts": 16, "moe_intermediate_size": 8, "moe_latent_size": 32, '
      .. '"hybrid_override_pattern": "ME-"', { gated = false, layout = "separate", hidden = 32 } },
    { "gemma4_text", '"enable_moe_block": true, "num_experts": 16, "moe_intermediate_size": 8',
      { intermediate = 8, activation = "gelu_tanh" } },
  }) do
    it("reads the experts of " .. case[1], function()
      write(case[1], SIZES .. ', "num_experts_per_tok": 3, ' .. case[2])
      local spec = scratch:explain("config.json --experts")
      assert.same({ count = 16, top_k = 3 }, spec.experts)
      for key, expected in pairs(case[3]) do
        assert.equal(expected, spec[key], key)
      end
      assert.is_nil(scratch:explain("config.json").experts)
    end)
  end

  it("has experts by default in every family that is a mixture", function()
    for model_type, family in pairs(families.text) do
      local section = { model_type = model_type, num_experts_per_tok = 1 }
      local given = import({ model_type = "llava", text_config = section }, nil, true)
      assert.equal(family.has_dense ~= nil, given ~= nil, model_type)
      assert.is_true(given == nil or assert(tilemlp.load(given)).experts.count >= 8)
    end
  end)

  it("is refused with --experts if it has none, too many, or does not say how many", function()
    write("llama", SIZES)
    scratch:fails("tilemlp import . --experts", "this llama model has no routed experts")
    write("nemotron_h", SIZES .. ', "hybrid_override_pattern": "M-"')
    scratch:fails("tilemlp import . --experts", "no routed experts")
    write("mixtral", SIZES .. ', "num_local_experts": 2048')
    scratch:fails("tilemlp import . --experts", "num_local_experts: ", "num_experts_per_tok: miss")
    local share = scratch:explain("config.json --experts --set experts.count=64")
    assert.same({ count = 64, top_k = 2 }, share.experts)
    write("llama4_text", SIZES .. ', "num_local_experts": 4, "num_experts_per_tok": 2')
    scratch:fails("tilemlp import . --experts", "weights an expert's input")
    scratch:fails("tilemlp explain llama3_8b --experts", "this spec has none")
    scratch:fails(
      "tilemlp run llama3_8b --target cpu --routing uneven",
      "needs a spec with experts"
    )
  end)

  it("takes Infinity as no limit, however Python wrote it, and refuses NaN", function()
    for _, limit in ipairs({ "Infinity", '{"__float__": "Infinity"}', "1e999" }) do
      local text = '"a": "NaN \\" Infinity \\\\", '
      write("gpt_oss", text .. SIZES .. ', "swiglu_alpha": 1.5, "swiglu_limit": ' .. limit)
      local spec = scratch:succeeds("tilemlp import .")
      support.contains(spec, "return (up + 1) * (gate * sigmoid(1.5 * gate))")
    end
    write("gpt_oss", SIZES .. ', "swiglu_limit": NaN')
    scratch:fails("tilemlp import .", "swiglu_limit: expected a number, got NaN")
  end)

  it("of a quantised checkpoint gets a note", function()
    write("llama", SIZES .. ', "quantization_config": {"quant_method": "awq", "bits": 4}')
    support.contains(scratch:succeeds("tilemlp import ."), 'quantization_config ("awq")')
    local nf4 = '"quant_method": "bitsandbytes", "load_in_4bit": true, "bnb_4bit_quant_type": "nf4"'
    write("llama", SIZES .. ', "quantization_config": {' .. nf4 .. "}")
    support.contains(scratch:succeeds("tilemlp import ."), 'add weights = "nf4"')
    local experts = ', "num_local_experts": 4, "num_experts_per_tok": 2'
    write("mixtral", SIZES .. experts .. ', "quantization_config": {' .. nf4 .. "}")
    support.contains(scratch:succeeds("tilemlp import . --experts"), "dequantise them first")
  end)

  it("whose layers differ is refused until --set chooses", function()
    local choose = "config.json --set intermediate=128"
    write("llama", '"hidden_size": 64, "intermediate_size": [96, 96, 128]')
    scratch:fails("tilemlp import .", "intermediate_size: is a list", "96 and 128", "--set inter")
    scratch:write("moe.json", '{"model_type": "mixtral", "num_experts": [4, 8]}')
    local report = scratch:fails("tilemlp import moe.json --experts", "got a list")
    assert.equal(1, select(2, report:gsub("num_experts:", "")))
    assert.equal(128, scratch:explain(choose).intermediate)
    write("llama", SIZES .. ', "per_layer_config": {"1": {"intermediate_size": 128}}')
    scratch:fails(
      "tilemlp import .",
      "per_layer_config: gives some layers another intermediate_size"
    )
    assert.equal(128, scratch:explain(choose).intermediate)
    write("llama", '"hidden_size": 64, "intermediate_size": [96, 96]')
    assert.equal(96, scratch:explain("config.json").intermediate)
  end)

  it("reads the same with a byte-order mark, CRLF, nulls and 64.0", function()
    write("llama", SIZES)
    local expected = scratch:explain("config.json")
    local keys = '"intermediate_size": 9.6e1,\r\n"hidden_act": null,\r\n"hidden_size": 64.0'
    scratch:write("saved", "\239\187\191{\r\n" .. keys .. ',\r\n"model_type": "llama"}\r\n')
    assert.same(expected, scratch:explain("saved"))
  end)

  it("of an unknown family is refused with a spec to fill in", function()
    write("llama9", SIZES)
    scratch:fails("tilemlp import config.json", '"llama9"', "gated = ?", "hidden_size is 64")
  end)

  it("has all its mistakes listed under its own keys", function()
    write("llama", '"hidden_size": -1, "hidden_act": "zish"')
    scratch:fails(
      "tilemlp import config.json",
      "config.json: hidden_size: expected a whole number",
      "config.json: hidden_act: expected",
      "config.json: intermediate_size: missing"
    )
  end)

  it("that is not JSON is refused", function()
    for _, contents in ipairs({ "", '{"model_type": "llama"', "[1]", "{} {}", ("["):rep(1e6) }) do
      scratch:write("config.json", contents)
      scratch:fails("tilemlp explain config.json", "config.json: not a JSON config")
    end
  end)
end)

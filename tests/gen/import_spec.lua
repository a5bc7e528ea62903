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
  end)

  it("whose layers differ is refused until --set chooses", function()
    local choose = "config.json --set intermediate=128"
    write("llama", '"hidden_size": 64, "intermediate_size": [96, 96, 128]')
    scratch:fails("tilemlp import .", "intermediate_size: is a list", "96 and 128", "--set inter")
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

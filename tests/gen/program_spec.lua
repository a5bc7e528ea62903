local support = require("tests.gen.support")

local explain = require("tilemlp.emit.explain")
local render = require("tilemlp.emit.render")
local system = require("tilemlp.cli.system")
local tilemlp = require("tilemlp")

local function stages(extra, target)
  return tilemlp.stages(assert(tilemlp.load(support.spec(extra))), target or "cuda")
end

local function program(extra)
  return stages(extra).model
end

local function printed(stage, extra, target)
  return (explain.stage(stages(extra, target), stage):gsub("  +", "|"))
end

local function shapes(extra)
  local result = {}
  for _, param in ipairs(program(extra).params) do
    result[param.name] = { param.rows, param.cols }
  end
  return result
end

describe("a program", function()
  it("has 11 products when gated, however the weights lie, and 7 when not", function()
    for _, layout in ipairs({ "separate", "stacked", "interleaved" }) do
      assert.equal(11, explain.products(program('bias = true, layout = "' .. layout .. '"')))
    end
    assert.equal(7, explain.products(program("gated = false")))
  end)

  it("takes weights in the shapes that checkpoints store", function()
    assert.same({ gate = { 24, 16 }, up = { 24, 16 }, down = { 16, 24 } }, shapes())
    assert.same({ gate_up = { 48, 16 }, down = { 16, 24 } }, shapes('layout = "stacked"'))
    assert.same(
      { gate_up = { 16, 48 }, down = { 24, 16 }, gate_up_bias = { 1, 48 }, down_bias = { 1, 16 } },
      shapes('layout = "interleaved", weight_order = "in_out", bias = true')
    )
  end)

  it("keeps interleaved pairs together unless alternate rows will do", function()
    assert.is_false(program('layout = "interleaved"').paired)
    assert.is_true(program('layout = "interleaved", bias = true').paired)
    assert.is_true(program('layout = "interleaved", weight_order = "in_out"').paired)
  end)

  it("gives a tie one tensor and one gradient", function()
    local ties = 'ties = { gate = "up", down = "up" }'
    assert.same({ up = { 24, 16 } }, shapes(ties))
    support.contains(
      printed("model", ties),
      "y = value * up_weight\n",
      "up_weight_grad = up_grad^T * x + value^T * dy\n"
    )
  end)

  it("scales the down bias and its gradient", function()
    support.contains(
      printed("model", "bias = true, output_scale = 0.5"),
      "down_weight^T + 0.5 * down_bias\n",
      "down_bias_grad = 0.5 * column sums of dy\n",
      "up_bias_grad = column sums of up_grad\n"
    )
  end)

  it("has a fingerprint of the function alone", function()
    local sources = system.read_sources(".")
    local function fingerprint(extra)
      local spec = assert(tilemlp.load(support.spec(extra)))
      local files = assert(tilemlp.generate(spec, "cpu", sources))
      return (assert(files[spec.name .. "_program.c"]:match("fingerprint = (%S+)")))
    end
    local plain = fingerprint()
    assert.equal(plain, fingerprint('name = "other", tile = { rows = 8 }, keep = "all"'))
    assert.equal(plain, fingerprint("activation = function(x) return x * sigmoid(x) end"))
    local others = { "hidden = 17", "bias = true", "output_scale = 2", "activation = gelu" }
    for _, other in ipairs(others) do
      assert.not_equal(plain, fingerprint(other))
    end
    assert.equal("UINT64_C(0x37bbf21664785d0b),", plain) -- callers may have stored it
    assert.equal(plain, fingerprint('compute = "dtype", sharding = "fsdp", gather = "fp8"'))
    local wider = "intermediate = 32"
    assert.not_equal(fingerprint(wider), fingerprint(wider .. ', compute = "fp8"'))
  end)
end)

describe("the stages", function()
  local FP8 = 'compute = "fp8", intermediate = 32'

  it("leave the program that they were given as it was", function()
    assert.equal(printed("model", "intermediate = 32"), printed("model", FP8))
    assert.is_nil(stages().precision.launches)
    assert.is_nil(stages().fuse.storage)
  end)

  it("guard each operation by the results that need it", function()
    support.contains(
      printed("model"),
      "value_grad = dy * down_weight\n|for dx, gate, up\n",
      "up = x * up_weight^T\n|for down, dx, gate, up; unless kept\n",
      "value = activation(gate, up)\n|for down\n"
    )
  end)

  it("give an FP8 factor a copy for each axis that it is summed over", function()
    support.contains(
      printed("precision", FP8),
      "|x_by_hidden|[tokens, hidden]|e4m3|per tile\n",
      "|x_by_tokens|[hidden, tokens]|e4m3|per tile\n",
      "|down_weight_by_units|[hidden, units]|e4m3|per call\n",
      "y = value_by_units * down_weight_by_units^T\n"
    )
    assert.falsy(printed("precision"):find("e4m3"))
  end)

  -- On Hopper those casts run beside the last launch of the tile before.
  it("start an FP8 tile with casts whose copies no plain product reads", function()
    local function operations(launches, found)
      for _, launch in ipairs(launches) do
        for _, operation in ipairs(launch.arguments and launch.arguments[1] or {}) do
          found[#found + 1] = { kernel = launch.kernel, operation = operation }
        end
        operations(launch.otherwise or {}, operations(launch.body or {}, found))
      end
      return found
    end
    local variants = { "", "gated = false", 'bias = true, layout = "interleaved"' }
    variants[#variants + 1] = 'ties = { down = "up" }'
    variants[#variants + 1] = 'weights = "nf4", adapter = { rank = 4 }'
    for _, variant in ipairs(variants) do
      local lowered = stages(FP8 .. ", " .. variant).allocate
      for pass, launches in pairs(lowered.launches) do
        local homes, early, starting = lowered.homes[pass], {}, true
        for _, step in ipairs(operations(launches.tile, {})) do
          starting = starting and step.kernel == "cast"
          for _, name in ipairs(starting and step.operation.outputs or {}) do
            early[homes[name] or name] = true
          end
          for _, term in ipairs(step.kernel == "multiply" and step.operation.terms or {}) do
            assert.is_nil(early[homes[term[1]] or term[1]] or early[homes[term[2]] or term[2]])
          end
        end
        assert.is_true(early.x_by_hidden)
      end
    end
  end)

  it("fuse only where the target and the spec allow", function()
    local fused = "fused_activate: gate_product, up_product"
    support.contains(printed("fuse"), fused, "multiply: dx_product, gate_weight_grad_product")
    assert.falsy(printed("fuse", "", "cpu"):find(fused))
    assert.falsy(printed("fuse", 'dtype = "fp32"'):find(fused))
    assert.falsy(printed("fuse", FP8, "cpu"):find("|activate"))
  end)

  it("let the activation's results overwrite inputs of their shape", function()
    support.contains(printed("allocate"), "also gate in forward; also value_grad in backward")
    assert.falsy(printed("allocate", 'layout = "interleaved", bias = true'):find("in forward"))
  end)

  it("can each be printed by explain", function()
    local scratch = support.scratch()
    finally(function()
      scratch:remove()
    end)
    local command = "tilemlp explain llama3_8b_fp8 --stage "
    support.contains(scratch:succeeds(command .. "allocate"), "Workspace", "x_by_hidden")
    support.contains(scratch:succeeds(command .. "emit"), "static const char *start_backward(")
    scratch:fails(command .. "link", "--stage")
  end)
end)

describe("the renderer", function()
  it("fills strings, lines and conditions, and leaves C alone", function()
    local conditions = "@{if yes}\nkept\n@{end}\n@{if not yes}\nlost\n@{end}\n"
    local template = "#if @{a}->b % 2\n  @{lines}\n" .. conditions
    local holes = { a = "%1", lines = { "x", "", "y" }, yes = true }
    assert.equal("#if %1->b % 2\n  x\n\n  y\nkept\n", render(template, holes, "t"))
  end)

  it("refuses a misspelt hole and an open condition", function()
    local _, misspelt = pcall(render, "\n@{nmae}", { name = "x" }, "t.in")
    assert.equal("t.in:2: no string for the hole @{nmae}", misspelt)
    local _, open = pcall(render, "@{if a}\n", { a = true }, "t.in")
    support.contains(open, "without @{end}")
  end)
end)

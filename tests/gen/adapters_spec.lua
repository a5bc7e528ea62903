-- The spec keys `adapter` and `weights`. tests/layer checks what such layers compute.
local support = require("tests.gen.support")

local explain = require("tilemlp.emit.explain")
local system = require("tilemlp.cli.system")
local tilemlp = require("tilemlp")
local write_spec = require("tilemlp.spec.write")

local function load(keys, set)
  return assert(tilemlp.load(support.spec(keys), { set = set }))
end

--- The factors' shapes, as one line.
local function factors(keys, set)
  local words = {}
  for _, param in ipairs(tilemlp.stages(load(keys, set), "cpu").model.params) do
    local shape = ("%s %dx%d"):format(param.name, param.rows, param.cols)
    words[#words + 1] = param.name:find("_[ab]$") and shape or nil
  end
  return table.concat(words, ", ")
end

describe("adapters", function()
  it("have PEFT's shapes, whatever the weights' order", function()
    local all = "gate_a 4x16, gate_b 24x4, up_a 4x16, up_b 24x4, down_a 4x24, down_b 16x4"
    assert.equal(all, factors("adapter = { rank = 4 }"))
    assert.equal(all, factors('adapter = { rank = 4 }, weight_order = "in_out"'))
    assert.equal(all, factors("", { "adapter.rank=4" }))
    assert.equal(
      "gate_up_a 1x16, gate_up_b 48x1, down_a 256x24, down_b 16x256",
      factors('adapter = { rank = { gate_up = 1, down = 256 } }, layout = "stacked"')
    )
  end)

  it("let sweeps of x and dy run beside a tile's last products, and beside each other", function()
    for _, keys in ipairs({ "", 'layout = "stacked"', 'compute = "fp8", intermediate = 32' }) do
      local program = tilemlp.stages(load("adapter = { rank = 4 }, " .. keys), "cuda").precision
      for _, pass in ipairs({ program.forward, program.backward }) do
        local writers, overlapping = {}, {}
        for _, operation in ipairs(pass) do
          local overlaps = operation.role == "output" or operation.role == "gradient"
          for _, field in ipairs(operation.fields) do
            overlaps = overlaps or field[1] == "of_input"
          end
          if overlaps then
            assert.is_nil(writers[operation.outputs[1]])
            writers[operation.outputs[1]], overlapping[#overlapping + 1] = operation, operation
          end
        end
        assert.is_true(#overlapping >= 2)
        for _, operation in ipairs(overlapping) do
          for _, input in ipairs(operation.inputs) do
            assert.is_nil(writers[input], input)
          end
        end
      end
    end
  end)

  it("go on the weights that are named, also by PEFT's names", function()
    local up = "up_a 4x16, up_b 24x4"
    assert.equal(up, factors('adapter = { rank = 4, on = { "up_proj" } }'))
    assert.equal(up, factors('adapter = { rank = 4, on = "up" }, layout = "stacked"'))
    assert.equal(
      up .. ", down_a 4x24, down_b 16x4",
      factors("adapter = { rank = 4 }, gated = false")
    )
  end)

  it("are written as they are read", function()
    local spec = load('adapter = { rank = 4, on = { "down", "up" }, dtype = "float32" }')
    local expected = { rank = 4, on = { "up", "down" }, dtype = "fp32" }
    assert.same(expected, assert(tilemlp.load(write_spec(spec))).adapter)
  end)

  it("cost a frozen weight no product for its gradient, and add only thin ones", function()
    local function products(keys)
      return explain.products(tilemlp.stages(load(keys), "cpu").model)
    end
    assert.equal(11, products("adapter = { rank = 4 }"))
    assert.equal(8, products('adapter = { rank = 4 }, weights = "nf4"'))
  end)

  it("each have a fingerprint of their own", function()
    local sources, seen = system.read_sources("."), {}
    for _, keys in ipairs({
      "",
      'weights = "nf4"',
      "adapter = { rank = 4 }",
      "adapter = { rank = 5 }",
      'adapter = { rank = 4, dtype = "fp32" }',
      'adapter = { rank = 4, on = { "up" } }',
    }) do
      local program = assert(tilemlp.generate(load(keys), "cpu", sources))["mlp_program.c"]
      local fingerprint = program:match("fingerprint = (%S+)")
      assert.is_nil(seen[fingerprint], keys)
      seen[fingerprint] = true
    end
  end)

  it("are refused with the reason", function()
    for keys, words in pairs({
      ["adapter = { rank = 0 }"] = "adapter.rank: expected a whole number from 1 to 256",
      ["adapter = { rank = 257 }"] = "from 1 to 256",
      ["adapter = { rank = { down = 1.5 } }"] = "adapter.rank.down",
      ["adapter = { rank = {} }"] = "a rank for at least one",
      ["adapter = {}"] = "adapter.rank: missing",
      ["adapter = 16"] = "such as { rank = 16 }",
      ["adapter = { r = 16 }"] = 'did you mean "rank"',
      ["adapter = { rank = 16, alpha = 32 }"] = "are arguments of a call",
      ["adapter = { rank = { up_proj = 16 } }"] = 'did you mean "up"',
      ["lora = { rank = 16 }"] = 'did you mean "adapter"',
      ["adapter = { rank = 4, on = {} }"] = "at least one name",
      ['adapter = { rank = 4, on = { "q_proj" } }'] = "q_proj",
      ['adapter = { rank = { up = 4 }, on = { "down" } }'] = "the weights that adapter.rank does",
      ['adapter = { rank = 4, on = { "gate_up" } }'] = "needs a layout that packs",
      ['adapter = { rank = 4, on = { "gate" } }, gated = false'] = "no gate to adapt",
      ['adapter = { rank = 4, on = "up" }, layout = "interleaved", bias = true'] = "one product",
      ['adapter = { rank = 4, dtype = "fp16" }'] = 'expected "fp32" or the weights\' "bf16"',
      ['adapter = { rank = 4 }, sharding = "tensor"'] = "a part of the factors' gradients",
      ['weights = "nf4", sharding = "tensor"'] = "cut through the blocks",
      ['weights = "nf4", sharding = "fsdp", gather = "fp8"'] = "gathered as they are",
      ['weights = "fp4"'] = 'expected "dtype" or "nf4"',
    }) do
      local spec, report = tilemlp.load(support.spec(keys))
      assert.is_nil(spec, keys)
      support.contains(report, words)
    end
    local _, report = tilemlp.load(support.spec(), { set = { "adapter.rank.up=8" } })
    support.contains(report, "'adapter.rank={ up = ... }'")
  end)
end)

describe("a QLoRA bundle", function()
  local scratch
  setup(function()
    scratch = support.scratch()
    local adapter = 'adapter = { rank = 8, on = { "up" }, dtype = "fp32" }'
    scratch:write("mlp.lua", support.spec('gated = false, weights = "nf4", ' .. adapter))
  end)
  teardown(function()
    scratch:remove()
  end)

  local RUN = "CFLAGS=-O0 tilemlp run mlp.lua --target cpu --tokens 40 -o b"

  it("has a README whose call runs", function()
    scratch:succeeds(RUN)
    local include, calls = scratch:read("b/README.md"):match("```c\n(#include.-\n)(.-)```")
    local buffers = "workspace saved x y dx dy up down up_a up_b up_a_grad up_b_grad "
      .. "up_absmax down_absmax"
    scratch:write(
      "trainer.c",
      table.concat({
        include .. "#include <stdio.h>\n#include <stdlib.h>",
        "#define CHECK(call) { tilemlp_status s = call; if (s.code) return puts(s.message); }",
        "int main(void) { int tokens = 4, seed = 1; float scale = 2, dropout = 0.1;",
        buffers:gsub("%S+", "void *%0 = calloc(1, 1 << 20);") .. calls .. "}\n",
      }, "\n")
    )
    local libraries = "b/build/libmlp.a b/build/libtilemlp.a -lopenblas -lm -pthread"
    scratch:succeeds("cc -Ib -Ib/runtime trainer.c " .. libraries .. " && ./a.out")
  end)

  it("has a self-check that finds a fault in one factor's gradient", function()
    support.contains(scratch:succeeds(RUN), "frozen, in NF4; adapters on up (rank 8)", "d up_a")
    scratch:succeeds("sed -i 's/thin = up_low_grad/thin = up_low/' b/mlp_program.c")
    scratch:succeeds("make -C b CFLAGS=-O0 build/check")
    local report = scratch:fails("b/build/check --tokens 40", "the results are wrong")
    assert.equal("d up_a", report:match("(d [%l_]+) +%S+  WRONG"))
  end)
end)

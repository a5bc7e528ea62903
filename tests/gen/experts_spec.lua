local support = require("tests.gen.support")

local tilemlp = require("tilemlp")

local function load(...)
  local spec = { name = "moe", hidden = 64, intermediate = 32, activation = "silu" }
  spec.experts = { count = 8, top_k = 2 }
  return tilemlp.load(spec, { set = { ... } })
end

describe("the key experts", function()
  it("gives every weight and bias a leading axis", function()
    local shapes = {}
    local spec = assert(load("bias=true", "layout=stacked"))
    for _, param in ipairs(tilemlp.stages(spec, "cpu").model.params) do
      shapes[param.name] = { param.rows, param.cols }
    end
    assert.same({
      gate_up = { 8 * 64, 64 },
      down = { 8 * 64, 32 },
      gate_up_bias = { 8, 64 },
      down_bias = { 8, 64 },
    }, shapes)
  end)

  it("holds to its limits, and lets top_k exceed a rank's share of the experts", function()
    assert(load("experts.count=1024", "experts.top_k=32"))
    assert(load("experts.count=1", "experts.top_k=8"))
    assert.is_nil(assert(load("experts=none")).experts)
    assert.is_nil(assert(tilemlp.load(support.spec("experts = false"))).experts)
    support.contains(select(2, load("experts.count=1025")), "experts.count", "1024")
    support.contains(select(2, load("experts.top_k=33")), "experts.top_k", "32")
    support.contains(select(2, load("experts.top_k=0")), "experts.top_k")
    support.contains(select(2, load("experts=8")), "count = 128, top_k = 8")
  end)

  for _, case in ipairs({
    { "compute=fp8", "FP8's scales" },
    { "adapter.rank=8", "no axis of experts" },
    { "weights=nf4", "no axis of experts" },
    { "sharding=tensor", '"ddp" or "fsdp"' },
    { "ties.down=up", "x or dy" },
  }) do
    it("is refused beside " .. case[1] .. ", with the reason", function()
      support.contains(select(2, load(case[1])), "cannot be combined with experts", case[2])
    end)
  end

  -- The CUDA target starts whatever follows a combine beside it.
  it("ends a tile with a combine, and products that need neither its rows nor its sum", function()
    local model = tilemlp.stages(assert(load("bias=true")), "cuda").model
    assert.same("combine", model.forward[#model.forward].kind)
    local after, combine = {}, nil
    for _, operation in ipairs(model.backward) do
      if combine then
        after[#after + 1] = operation.outputs[1]
        for _, input in ipairs(operation.inputs) do
          assert.is_nil(input:find("^dx"), input)
        end
      end
      combine = combine or operation.kind == "combine"
    end
    assert.same({ "gate_weight_grad", "up_weight_grad", "down_weight_grad" }, after)
  end)

  it("is part of the fingerprint", function()
    local fingerprint = require("tilemlp.emit.fingerprint")
    local seen = {}
    local changes = { "experts=none", "bias=false", "experts.top_k=3", "experts.count=9" }
    for _, change in ipairs(changes) do
      local spec = assert(load(change))
      local value = fingerprint(spec, tilemlp.stages(spec, "cpu").model)
      assert.is_nil(seen[value], change)
      seen[value] = true
    end
  end)
end)

local support = require("tests.gen.support")

local explain = require("tilemlp.explain")
local render = require("tilemlp.emit.render")
local system = require("tilemlp.cli.system")
local tilemlp = require("tilemlp")

local function program(extra)
  return tilemlp.program(assert(tilemlp.load(support.spec(extra))))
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
      explain.program(program(ties)),
      "y = value * up_weight\n",
      "up_weight_grad = up_grad^T * x + value^T * dy\n"
    )
  end)

  it("scales the down bias and its gradient", function()
    support.contains(
      explain.program(program("bias = true, output_scale = 0.5")),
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

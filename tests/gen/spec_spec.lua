local support = require("tests.gen.support")

local tilemlp = require("tilemlp")
local write_spec = require("tilemlp.spec.write")

local function load(extra, set)
  return assert(tilemlp.load(support.spec(extra), { set = set }))
end

local function mistakes(source, set)
  local spec, report = tilemlp.load(source, { origin = "my.lua", set = set })
  assert.is_nil(spec)
  return report
end

describe("a spec of format 1", function()
  it("has these defaults for ever", function()
    local spec = load()
    spec.formula = nil
    assert.same({
      format = 1,
      name = "mlp",
      hidden = 16,
      intermediate = 24,
      activation = "silu",
      gated = true,
      bias = false,
      dtype = "bf16",
      layout = "separate",
      weight_order = "out_in",
      ties = {},
      output_scale = 1,
      tile = "auto",
      keep = "none",
      sharding = "none",
      compute = "dtype",
      gather = "dtype",
      weights = "dtype",
    }, spec)
  end)

  for _, case in ipairs({
    { 'activation = "SwiGLU"', "activation", "silu" },
    { "activation = gelu", "activation", "gelu" },
    { 'activation = "gelu_pytorch_tanh"', "activation", "gelu_tanh" },
    { 'activation = "Squared ReLU"', "activation", "relu2" },
    { 'dtype = "bfloat16"', "dtype", "bf16" },
    { 'dtype = "torch.float16"', "dtype", "fp16" },
    { "hidden = 8192 / 2", "hidden", 4096 },
    { 'tile = { budget = "512 MB" }', "tile", { budget = 512000000 } },
    { 'tile = { budget = "1.5GiB" }', "tile", { budget = 1610612736 } },
    { 'keep = "2 kib"', "keep", 2048 },
    { 'keep = "ALL"', "keep", "all" },
    { "keep = 0", "keep", "none" },
  }) do
    it("reads " .. case[1], function()
      assert.same(case[3], load(case[1])[case[2]])
    end)
  end

  it("reads the same as Windows saves it", function()
    local plain = support.spec("bias = true, -- a comment")
    local expected = write_spec(assert(tilemlp.load(plain)))
    for _, saved in ipairs({
      "\239\187\191" .. plain:gsub("\n", "\r\n"),
      "\255\254" .. plain:gsub(".", "%0\0"),
    }) do
      assert.equal(expected, write_spec(assert(tilemlp.load(saved))))
    end
  end)

  it("may be a table, which is left as it was", function()
    local given =
      { name = "a", hidden = 2, intermediate = 3, activation = "relu", tile = { rows = 4 } }
    assert.same({ count = 2 }, tilemlp.load(given, { set = { "tile.count=2" } }).tile)
    assert.same({ rows = 4 }, given.tile)
  end)

  it("takes overrides of every kind", function()
    local spec = load('ties = { gate = "up" }', {
      "hidden=64",
      "bias=true",
      "ties.down=up",
      "tile={ rows = 8 }",
      "output_scale=-1e-2",
      "activation=function(x) return x * x end",
    })
    assert.same(
      { 64, true, { gate = "up", down = "up" }, { rows = 8 }, -0.01, "custom" },
      { spec.hidden, spec.bias, spec.ties, spec.tile, spec.output_scale, spec.activation }
    )
  end)
end)

describe("a bad spec", function()
  it("lists every mistake, with its place and a suggestion", function()
    local report = mistakes(
      [[return {
        name = "my-mlp",
        hiden = 64,
        intermediate = 0.5,
        activation = "sliu",
        tile = { row = 4 },
        hidden_size = 64,
      }]],
      { "dtype=bf61" }
    )
    support.contains(
      report,
      "my.lua:2: name: expected a letter and then",
      'did you mean "my_mlp"?',
      'my.lua:3: hiden: unknown key; did you mean "hidden"?',
      "my.lua: hidden: missing",
      "my.lua:4: intermediate: expected a whole number from 1 to 1048576, got 0.5",
      'got "sliu"; did you mean "silu"?',
      'my.lua:6: tile.row: unknown key; did you mean "rows"?',
      'my.lua:7: hidden_size: unknown key; did you mean "hidden"?',
      '--set: dtype: expected "bf16", "fp16" or "fp32", got "bf61"; did you mean "bf16"?'
    )
  end)

  for _, case in ipairs({
    { "format = 2", "needs a newer tilemlp" },
    { 'name = "x; rm -rf $(HOME)"', "name: expected" },
    { 'name = "a\\nb"', '"a\\x0Ab"' },
    { 'name = "math"', "would hide a system header" },
    { 'name = "tilemlp_plan"', "would clash" },
    { "hidden = 2 ^ 20 + 1", "from 1 to 1048576" },
    { "hidden = 0 / 0", "got NaN" },
    { "dtype = bf16", "unknown name bf16; text needs quotes" },
    { "bias = True", "did you mean true?" },
    { 'activation = "GeGLU"', "is ambiguous" },
    { 'activation = "swiglu", gated = false', "is gated, but gated is false" },
    { 'tile = { budget = "1G" }', 'is ambiguous: write "1GiB"' },
    { 'keep = "1,5 GB"', "is ambiguous" },
    { "tile = { rows = 1, count = 2 }", "exactly one of" },
    { "tile = {}", "exactly one of" },
    { 'layout = "stacked", gated = false', "gated is false" },
    { 'layout = "stacked", ties = { down = "up" }', "a tie needs layout" },
    { 'ties = { gate = "up" }, gated = false', "no gate to tie" },
    { "output_scale = 1e39", "fits in fp32" },
    { 'compute = "fp8"', "multiples of 16, but intermediate is 24" },
    { 'compute = "fp8", hidden = 8, intermediate = 32', "multiples of 16, but hidden is 8" },
    { 'compute = "fp8", intermediate = 32, dtype = "fp32"', 'needs dtype = "bf16" or "fp16"' },
    { 'compute = "pf8"', 'did you mean "fp8"?' },
    { 'gather = "fp8", sharding = "ddp"', 'only sharding = "fsdp" gathers' },
    { "activation = function(g, u) return g * u end, gated = false", "needs a gate" },
    { "activation = function(g) return g > 0 and g or 0 end", "use min, max, clamp or relu" },
    { "activation = function(g) return sigmod(g) end", "did you mean sigmoid?" },
    { "activation = function(g) local _ = g end", "got nothing" },
    { 'activation = function(g) return g * "1); evil(" end', "expected a number or a formula" },
    { 'activation = function() return { op = "input", name = "x" } end', "got a table" },
    { 'activation = function(g) g.name = "x" return g end', "no fields" },
    { "activation = function(g) return g / 0 end", "not in fp32" },
    { "activation = function(g) return clamp(g, 1, -1) end", "low above high" },
    { "activation = function(g) for _ = 1, 129 do g = tanh(g) end return g end", "128 operations" },
    { "activation = function(g) return math.floor(g) end", "math.floor takes a plain number" },
    { "activation = function(g) return g % 2 end", "no remainder" },
    { "hidden = ", "my.lua:4:" },
  }) do
    it("is refused for " .. case[1], function()
      support.contains(mistakes(support.spec(case[1])), case[2])
    end)
  end

  it("is given the formula of an activation that is not built in, not a near name", function()
    for _, name in ipairs({ "elu", "Hardswish", "leaky_relu", "relu6", "selu", "tanh" }) do
      local report = mistakes(support.spec('activation = "' .. name .. '"'))
      assert.falsy(report:find("did you mean"), report)
      assert.equal("custom", load(report:match("set (activation = .*)")).activation)
    end
  end)

  it("is not blamed for an unknown name in an override", function()
    local report = mistakes(support.spec(), { "activation=function(x) return softsign(x) end" })
    support.contains(report, "--set: activation: unknown name softsign")
  end)

  it("is told to return its table", function()
    support.contains(mistakes("hidden = 4"), "it returns nothing")
  end)
end)

for _, lua in ipairs({ "luajit", "lua5.4" }) do
  describe("the sandbox on " .. lua, function()
    local scratch
    setup(function()
      scratch = support.scratch()
    end)
    teardown(function()
      scratch:remove()
    end)

    local double = 'local s = "x" while true do s = s .. s end'
    local widest = 'local s = "x" for _ = 1, 17 do s = s .. s end s = s' .. (" .. s"):rep(180)
    for _, case in ipairs({
      { "a command", 'os.execute("touch escaped")', "unknown name os" },
      { "a file", 'io.open("escaped", "w")', "unknown name io" },
      { "more code", 'load("return 1")()', "unknown name load" },
      { "string methods", 'return ("x"):rep(1e9)', "attempt to index" },
      { "bytecode", "\27Lua", "must be text" },
      { "an endless loop", "while true do end", "endless loop" },
      { "endless recursion", "local function f() return 1 + f() end f()", "bad.lua" },
      { "a growing string", double, "memory" },
      { "one huge string", widest, "memory" },
      { "a growing table", "local t = {} for i = 1, 1e9 do t[i] = {} end", "memory" },
      { "deep nesting", "return " .. ("{"):rep(9000) .. ("}"):rep(9000), "nested too deeply" },
      { "a huge file", ("-"):rep(70000), "64 KiB" },
      {
        "an endless activation",
        support.spec("activation = function() repeat until false end"),
        "endless",
      },
    }) do
      it("refuses " .. case[1] .. " within 256 MiB, and writes nothing", function()
        scratch:write("bad.lua", case[2])
        local command = lua .. " " .. support.tilemlp .. " generate bad.lua"
        scratch:fails("ulimit -v 262144; timeout 60 " .. command, case[3])
        assert.equal("bad.lua\n", scratch:succeeds("ls -A"))
      end)
    end
  end)
end

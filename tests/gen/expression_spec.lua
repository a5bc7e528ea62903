-- The emitted C is compiled and run. Its reference is the same formula on plain Lua numbers.
local support = require("tests.gen.support")

local system = require("tilemlp.cli.system")
local tilemlp = require("tilemlp")
local write_spec = require("tilemlp.spec.write")

local sources = system.read_sources(".")

local function load_formula(formula, extra)
  local activation = "activation = function(gate, up) return " .. formula .. " end, "
  return assert(tilemlp.load(support.spec(activation .. (extra or ""))))
end

local PRIMITIVES = [[
#include <math.h>
#include <stdio.h>
#define TILEMLP_INLINE static inline
#define tm_exp expf
#define tm_log logf
#define tm_tanh tanhf
#define tm_erf erff
#define tm_softplus(x) (tm_max(x, 0) + log1pf(expf(-fabsf(x))))
#define tm_recip(x) (1 / (x))
#define tm_sigmoid(x) (1 / (1 + expf(-(x))))
static inline float tm_min(float a, float b) { return a < b || a != a ? a : b; }
static inline float tm_max(float a, float b) { return a > b || a != a ? a : b; }
#define REPORT(n, gate, up) { float v, g, u; grad##n(gate, up, 2, &v, &g, &u); \
  printf("%.9g %.9g %.9g %.9g ", value##n(gate, up), v, g / 2, u / 2); \
  printf("%.17g\n", formula##n(gate, up)); }
]]

-- Fills in each point of each case with what the generated functions give there.
local function run_in_c(cases)
  local program, calls = { PRIMITIVES }, {}
  for n, case in ipairs(cases) do
    local files = assert(tilemlp.generate(case.spec, "cpu", sources))
    local activation = files["mlp_cpu.c"]:match("(/%* ==== templates/bundle/activation.-)/%* ====")
    program[#program + 1] = (activation .. files["mlp_formula.h"])
      :gsub("BUNDLE_MLP", "CASE" .. n)
      :gsub("activation%(", "value" .. n .. "(")
      :gsub("activation_grad%(", "grad" .. n .. "(")
      :gsub("layer_formula%(", "formula" .. n .. "(")
    for _, point in ipairs(case.points) do
      calls[#calls + 1] = ("REPORT(%d, %s, %s)"):format(n, point[1], point[2])
    end
  end
  local scratch = support.scratch()
  local main = "int main(void) {\n" .. table.concat(calls, "\n") .. "\n}\n"
  scratch:write("cases.c", table.concat(program) .. main)
  local output = scratch:succeeds("cc -std=c11 -Wall -Wextra -Werror cases.c -lm && ./a.out")
  scratch:remove()
  local words = output:gmatch("%S+")
  for _, case in ipairs(cases) do
    for _, point in ipairs(case.points) do
      for _, field in ipairs({ "forward", "value", "gate_grad", "up_grad", "formula" }) do
        local word = words()
        point[field] = not word:find("[ni]") and tonumber(word) or 0 / 0
      end
    end
  end
end

local reference = { exp = math.exp, log = math.log, sqrt = math.sqrt, abs = math.abs }
reference.min, reference.max = math.min, math.max
function reference.tanh(x)
  return x > 20 and 1 or (math.exp(2 * x) - 1) / (math.exp(2 * x) + 1)
end
function reference.erf(x) -- Simpson's rule
  local steps, sum = 2000, 0
  x = math.max(-6, math.min(x, 6))
  for i = 0, steps do
    sum = sum + (i % steps == 0 and 1 or 2 + i % 2 * 2) * math.exp(-(x * i / steps) ^ 2)
  end
  return sum * x / steps / 3 * 2 / math.sqrt(math.pi)
end
function reference.sigmoid(x)
  return (1 + reference.tanh(x / 2)) / 2
end
function reference.clamp(x, low, high)
  return x < low and low or x > high and high or x
end
function reference.relu(x)
  return x > 0 and x or 0
end
function reference.relu2(x)
  return x > 0 and x * x or 0
end
function reference.softplus(x)
  return x > 40 and x or math.log(1 + math.exp(x))
end
function reference.mish(x)
  return x * reference.tanh(reference.softplus(x))
end
function reference.silu(x)
  return x / (1 + math.exp(-x))
end
function reference.quick_gelu(x)
  return x / (1 + math.exp(-1.702 * x))
end
function reference.gelu(x)
  return x * (1 + reference.erf(x / math.sqrt(2))) / 2
end
function reference.gelu_tanh(x)
  return x * (1 + reference.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x ^ 3))) / 2
end

-- Each @ is a smaller formula, each # a constant, and each $ one smaller formula used twice.
-- stylua: ignore
local SHAPES = {
  "(@ + @)", "(@ - @)", "(@ * @)", "(@ * @)", "(# * @)", "(@ + #)", "(# - @)", "(-@)", "(@ / #)",
  "(@ / (1 + @ ^ 2))", "(@ / (1 + exp(@)))", "(1 + tanh(@))", "($ * sigmoid($))", "($ + # * $)",
  "exp(tanh(@))", "log(2 + sigmoid(@))", "erf(@)", "sqrt(1 + @ ^ 2)", "abs(@)", "(tanh(@) ^ 3)",
  "((2 + tanh(@)) ^ -2)", "(2 ^ tanh(@))", "min(@, @)", "max(@, @)", "min(@, #)", "max(#, @)",
  "clamp(@, -0.6, 0.9)", "relu(@)", "relu2(@)", "silu(@)", "gelu(@)", "gelu_tanh(@)",
  "quick_gelu(@)", "softplus(@)", "mish(@)", "tanh(exp(@))", "(max(@, 0) ^ 1.5)", "log(sigmoid(@))",
}
local CONSTANTS = { "1", "(-1)", "2", "0.5", "(-0.3)", "1.25" }

-- math.random differs between interpreters.
local function new_random(seed)
  return function(count)
    seed = seed * 16807 % 2147483647
    return seed % count + 1
  end
end

local function random_formula(random, depth)
  if depth == 0 or random(8) == 1 then
    return random(2) == 1 and "gate" or "up"
  end
  local shared
  local formula = SHAPES[random(#SHAPES)]:gsub("[@#$]", function(hole)
    if hole == "$" then
      shared = shared or random_formula(random, depth - 1)
      return shared
    end
    return hole == "#" and CONSTANTS[random(#CONSTANTS)] or random_formula(random, depth - 1)
  end)
  return (formula:gsub("%-%-", "- -"))
end

local function assert_near(expected, got, tolerance, what)
  local message = ("%s: expected %.9g, got %.9g"):format(what, expected, got)
  assert.is_true(math.abs(got - expected) <= tolerance * (1 + math.abs(expected)), message)
end

describe("random formulas", function()
  local cases = {}
  setup(function()
    local random = new_random(tonumber(os.getenv("TEST_SEED") or "20240607"))
    for n = 1, 300 do
      local formula, points = random_formula(random, 2 + n % 3), {}
      local tied, scale = n % 7 == 0, n % 5 == 0 and -0.75 or 1
      for i = 1, 4 do
        points[i] = { (random(4096) - 2048.5) / 1024, (random(4096) - 2048.5) / 1024 }
      end
      local extra = "output_scale = " .. scale .. (tied and ', ties = { gate = "up" }' or "")
      local spec = load_formula(formula, extra)
      cases[n] = { spec = spec, points = points, formula = formula, tied = tied, scale = scale }
    end
    run_in_c(cases)
  end)

  it("keep their values, and have the derivatives of finite differences", function()
    local checked, step = 0, 1e-6
    for _, case in ipairs(cases) do
      local written =
        load("local gate, up = ... return " .. case.formula, "formula", "t", reference)
      local function layer(gate, up)
        return case.scale * written(case.tied and up or gate, up)
      end
      for _, point in ipairs(case.points) do
        local gate, up = point[1], point[2]
        local where, value = ("%s at %g, %g"):format(case.formula, gate, up), layer(gate, up)
        assert_near(written(gate, up), point.formula, 1e-9, where)
        assert_near(value, point.forward, 1e-5, where)
        assert_near(value, point.value, 1e-5, where)
        for field, by in pairs({ gate_grad = { step, 0 }, up_grad = { 0, step } }) do
          local right = (layer(gate + by[1], up + by[2]) - value) / step
          local left = (value - layer(gate - by[1], up - by[2])) / step
          if math.abs(right - left) < 1e-3 then -- not on a kink
            assert_near((left + right) / 2, point[field], 1e-4, field .. " of " .. where)
            checked = checked + 1
          end
        end
      end
    end
    assert.is_true(checked > 0.98 * #cases * 8)
  end)

  it("are printed as specs that compile to the same bundle", function()
    for n = 1, #cases, 3 do
      local again = assert(tilemlp.load(write_spec(cases[n].spec)))
      assert.same(
        tilemlp.generate(cases[n].spec, "cpu", sources),
        tilemlp.generate(again, "cpu", sources)
      )
    end
  end)
end)

describe("emitted activations", function()
  local FORMULAS = {
    -- The most operations and special functions that backward may take.
    ["silu(gate) * up"] = { 9, 1 },
    ["quick_gelu(gate) * up"] = { 11, 1 },
    ["gelu_tanh(gate) * up"] = { 16, 1 },
    ["gelu(gate) * up"] = { 15, 2 },
    ["relu(gate) * up"] = { 6, 0 },
    ["relu2(gate) * up"] = { 7, 0 },
    ["softplus(gate) * up"] = { 6, 2 },
    ["mish(gate) * up"] = { 28, 2 },
    ["gate / (1 + exp(-gate)) * up"] = { 9, 1 },
    ["(clamp(up, -7, 7) + 1) * quick_gelu(min(gate, 7))"] = { 19, 1 },
  }

  it("share their work with their derivatives", function()
    for formula, most in pairs(FORMULAS) do
      local code = tilemlp.stages(load_formula(formula), "cpu").model.epilogue.backward
      assert.is_true(code.operations <= most[1] and code.special <= most[2], formula)
    end
  end)

  it("stay finite for large gates, and pass NaN on", function()
    local cases = {}
    for formula in pairs(FORMULAS) do
      local points = { { "NAN", 1.5 }, { 1.5, "NAN" } }
      for _, gate in ipairs({ 11, -11, 40, -40, 256, -256 }) do
        points[#points + 1] = { gate, 1.5 }
      end
      cases[#cases + 1] = { spec = load_formula(formula), points = points, formula = formula }
    end
    run_in_c(cases)
    for _, case in ipairs(cases) do
      for i, point in ipairs(case.points) do
        local sum = point.value + point.gate_grad + point.up_grad
        assert.equal(i > 2, point.forward == point.forward, case.formula)
        assert.equal(i > 2, sum == sum, case.formula)
      end
    end
  end)

  it("have the right slope where a step on the way to the value is infinite", function()
    local cases = {}
    for i, case in ipairs({
      -- The formula, the gate, and the slope there.
      { "max(gate, 0) ^ 1.5", 0, 0 },
      { "gate + sqrt(max(gate, 0))", 0, 1 },
      { "gate + sqrt(gate * gate)", 0, 1 },
      { "gate + (gate * gate) ^ (1 + up * up)", 0, 1 },
      { "gate + exp(-1 / gate ^ 2)", 0, 1 },
      { "gate * tanh(log(1 + exp(gate)))", 89, 1 },
      { "gate * erf(log(1 + exp(gate)))", 1000, 1 },
      { "gate * tanh(exp(gate))", 89, 1 },
      { "gate * exp(-exp(-gate))", -89, 0 },
      { "gate * sigmoid(gate ^ 64)", 5, 1 },
      { "gate + gate / (2 + exp(-gate))", -100, 1 },
      { "gate + 1 / (2 + exp(gate * gate))", 9.375, 1 },
      { "gate + 1 / (exp(gate) + exp(-gate))", 100, 1 },
      { "gate + min(up * exp(gate), 5)", 100, 1 },
      { "gate + sqrt(exp(-gate * gate))", 9.75, 1 },
      { "log(1 + exp(gate * gate))", 9.375, 18.75 },
      { "log(sigmoid(gate))", -88.5, 1 },
      { "exp(gate) / (2 + exp(gate))", 60, 0 },
      { "softplus(gate)", 0, 0.5 },
    }) do
      local points = { { case[2], 1.5 } }
      cases[i] = { spec = load_formula(case[1]), points = points, what = case[1], slope = case[3] }
    end
    run_in_c(cases)
    for _, case in ipairs(cases) do
      assert_near(case.slope, case.points[1].gate_grad, 1e-5, case.what)
      assert_near(0, case.points[1].up_grad, 1e-5, case.what)
    end
  end)

  it("have finite slopes wherever a random formula is finite", function()
    local random, cases, checked = new_random(7), {}, 0
    local inner = { "exp(@)", "log(abs(@))", "1 / @", "abs(@) ^ 0.5", "@ ^ 40", "@ * exp(@)" }
    local outer = { "tanh(%s)", "erf(%s)", "sigmoid(%s)", "exp(-abs(%s))", "1 / (2 + abs(%s))" }
    for n = 1, 60 do
      local wild = inner[n % #inner + 1]:gsub("@", function()
        return random_formula(random, 1)
      end)
      local formula = "up * " .. outer[n % #outer + 1]:format(wild)
      local points = { { 0, 0 }, { 89, 0 }, { -89, 1 }, { 1, 1000 }, { -1000, -200 } }
      local spec =
        tilemlp.load(support.spec("activation = function(gate, up) return " .. formula .. " end"))
      cases[#cases + 1] = spec and { spec = spec, points = points, formula = formula }
    end
    run_in_c(cases)
    for _, case in ipairs(cases) do
      for _, point in ipairs(case.points) do
        local sum = point.gate_grad + point.up_grad
        if point.value == point.value then
          assert.equal(sum, sum, ("%s at %g, %g"):format(case.formula, point[1], point[2]))
          checked = checked + 1
        end
      end
    end
    assert.is_true(checked > 250)
  end)

  it("have PyTorch's slopes at kinks", function()
    local cases = {}
    for i, kink in ipairs({
      { "relu(gate) + up", { 0, 0 }, { 0, 1 } },
      { "abs(gate) + up", { 0, 0 }, { 0, 1 } },
      { "min(gate, 7) + max(up, 2)", { 7, 2 }, { 1, 1 } },
      { "clamp(gate, -7, 7) + clamp(up, -7, 7)", { 7, -7 }, { 1, 1 } },
      { "min(gate, up)", { 3, 3 }, { 0.5, 0.5 } },
      { "max(gate, up)", { 3, 3 }, { 0.5, 0.5 } },
    }) do
      cases[i] = { spec = load_formula(kink[1]), points = { kink[2] }, slopes = kink[3] }
    end
    run_in_c(cases)
    for _, case in ipairs(cases) do
      assert.same(case.slopes, { case.points[1].gate_grad, case.points[1].up_grad })
    end
  end)
end)

local support = require("tests.gen.support")

describe("the call in a bundle's README", function()
  it("runs, and is refused once its config states another type", function()
    local scratch = support.scratch()
    scratch:write("mlp.lua", support.spec("gated = false, bias = true"))
    scratch:succeeds("tilemlp generate mlp.lua --target cpu -o b && make -C b CFLAGS=-O0 all")
    local include, calls = scratch:read("b/README.md"):match("```c\n(#include.-\n)(.-)```")
    local buffers = "workspace saved x y dx dy up down up_bias down_bias "
      .. "up_grad down_grad up_bias_grad down_bias_grad"
    local function trainer(body)
      local check =
        "#define CHECK(call) { tilemlp_status s = call; if (s.code) return puts(s.message); }\n"
      local start = "#include <stdio.h>\n#include <stdlib.h>\n" .. check .. "int main(void) {\n"
      local declared = buffers:gsub("%S+", "void *%0 = calloc(1, 1 << 20);") .. "int tokens = 4;\n"
      scratch:write("trainer.c", include .. start .. declared .. body .. "}\n")
      return "cc -Ib -Ib/runtime trainer.c -Lb/build -lmlp && LD_LIBRARY_PATH=b/build ./a.out"
    end
    scratch:succeeds(trainer(calls))
    local with_floats = calls:gsub("config.dtype = TILEMLP_BF16", "config.dtype = TILEMLP_FP32")
    scratch:fails(trainer(with_floats), "fp32", "bf16")
    scratch:remove()
  end)
end)

describe("the self-check", function()
  local scratch
  before_each(function()
    scratch = support.scratch()
  end)
  after_each(function()
    scratch:remove()
  end)

  local RUN = "CFLAGS=-O0 tilemlp run mlp.lua --target cpu --tokens 8"

  it("says so when kinks leave it no gradient to compare", function()
    local formula = "function(g, u) return g * clamp(u, -1, 1) end"
    scratch:write("mlp.lua", support.spec("intermediate = 8192, activation = " .. formula))
    support.contains(scratch:succeeds(RUN), "NOT CHECKED: every gradient")
    assert.falsy(scratch:succeeds(RUN .. " --set dtype=fp32"):find("NOT CHECKED"))
  end)

  it("passes FP8 across kinks, and fails it on a wrong scale", function()
    local keys = 'hidden = 64, intermediate = 128, activation = "relu", compute = "fp8"'
    scratch:write("mlp.lua", support.spec(keys))
    local report = scratch:succeeds(RUN .. " --tokens 100 -o b")
    support.contains(report, "bf16 with FP8 products", "limit 1.2e-01", "at a kink")
    scratch:fails("b/build/check --path library", "computes in FP8, which has no library path")

    scratch:succeeds("sed -i 's/cast_for(dy_norm)/cast_for(1.2F * dy_norm)/' b/mlp_cpu.c")
    scratch:succeeds("make -C b CFLAGS=-O0 build/check")
    report = scratch:fails("b/build/check --tokens 100", "the results are wrong")
    assert.truthy(report:find("dx +%S+  WRONG"), report)
    assert.falsy(report:find(" y +%S+  WRONG"), report)
  end)

  it("passes FP8 where the value and the slope lie between the usual samples", function()
    local bump = "activation = function(x) return relu(1 - abs(x - 2)) end, gated = false"
    local keys = 'hidden = 256, intermediate = 128, compute = "fp8", ' .. bump
    scratch:write("mlp.lua", support.spec(keys))
    support.contains(scratch:succeeds(RUN .. " --tokens 200"), "with FP8 products")
  end)

  it("reaches the inputs at which a slope can be NaN beside a finite value", function()
    local formula = "function(x) return x * tanh(log(1 + exp(x))) + softplus(x) + mish(x) end"
    scratch:write("mlp.lua", support.spec('dtype = "fp32", activation = ' .. formula))
    support.contains(scratch:succeeds(RUN .. " -o b"), "dx is finite wherever y is")

    scratch:succeeds(
      "sed -i 's/== 0.0F ? 0.0F :/== 1e30F ? 0.0F :/' $(grep -rl '== 0.0F ? 0.0F' b)"
    )
    scratch:succeeds("make -C b CFLAGS=-O0 build/check")
    scratch:fails("b/build/check --tokens 8", "WRONG: y is finite and dx is not at gate = 89")
  end)

  it("passes experts under both routings, and fails a wrong routing weight", function()
    scratch:write("mlp.lua", support.spec("bias = true, experts = { count = 16, top_k = 3 }"))
    local report = scratch:succeeds(RUN .. " --tokens 64 --routing uneven -o b")
    support.contains(report, "3 of 16 for each token; uneven routing, with 0 to", "d routing")
    support.contains(scratch:succeeds("b/build/check --tokens 64"), "; even routing")

    scratch:succeeds("sed -i 's/= routing->weights.choice./= routing->weights[0]/' b/mlp_cpu.c")
    scratch:succeeds("make -C b CFLAGS=-O0 build/check")
    report = scratch:fails("b/build/check --tokens 64", "the results are wrong")
    assert.truthy(report:find("dx +%S+  WRONG"), report)
    assert.falsy(report:find(" y +%S+  WRONG"), report)
  end)

  it("blames the formula where float64 has no value for it either", function()
    scratch:write("mlp.lua", support.spec("activation = function(x) return log(x) end"))
    assert.falsy(scratch:fails(RUN, "even in float64, the formula is not finite"):find("WRONG"))
  end)
end)

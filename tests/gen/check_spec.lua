local support = require("tests.gen.support")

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

  it("blames the formula where float64 has no value for it either", function()
    scratch:write("mlp.lua", support.spec("activation = function(x) return log(x) end"))
    assert.falsy(scratch:fails(RUN, "even in float64, the formula is not finite"):find("WRONG"))
  end)
end)

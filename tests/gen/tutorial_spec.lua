-- docs/tutorial.md, followed to the letter.
local support = require("tests.gen.support")

describe("the tutorial", function()
  it("ends in a trainer whose loss falls as far as it says", function()
    local scratch = support.scratch()
    finally(function()
      scratch:remove()
    end)
    local page = assert(io.open(support.root .. "/docs/tutorial.md"))
    local text = page:read("*a")
    page:close()

    local output
    for language, listing in text:gmatch("```(%a+)\n(.-)```") do
      if language == "sh" then
        output = scratch:succeeds("set -e; export OPENBLAS_NUM_THREADS=1\n" .. listing .. "true")
      else
        scratch:write(language == "json" and "config.json" or "train.c", listing)
      end
    end
    local first = tonumber(output:match("step 0: loss (%S+)"))
    local last = tonumber(output:match("step 100: loss (%S+)"))
    assert.is_true(last < first / 4, output)
  end)
end)

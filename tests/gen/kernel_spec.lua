-- The `kernel` key, and `tilemlp tune` against stand-ins for nvidia-smi, nvcc and make.
local support = require("tests.gen.support")

local kernel = require("tilemlp.kernel")
local tilemlp = require("tilemlp")

local scratch
before_each(function()
  scratch = support.scratch()
  scratch:write("mlp.lua", support.spec("hidden = 4096"))
end)
after_each(function()
  scratch:remove()
end)

describe("the kernel key", function()
  it("defaults to the width with the fewest cycles", function()
    local widths = { [64] = 128, [576] = 192, [768] = 256, [896] = 224, [4096] = 256 }
    for hidden, width in pairs(widths) do
      local spec = tilemlp.load(support.spec("hidden = " .. hidden))
      assert.same({ band = 8, width = width }, kernel.choose(spec))
    end
  end)

  it("takes either field, and explain says where each came from", function()
    scratch:write("mlp.lua", support.spec("hidden = 896, kernel = { band = 3 }"))
    assert.same({ band = 3, width = 224 }, scratch:explain("mlp.lua").kernel)
    assert.same({ band = 3, width = 128 }, scratch:explain("mlp.lua --set kernel.width=128").kernel)
    local output = scratch:succeeds("tilemlp explain mlp.lua")
    support.contains(output, "3, from the spec", "224, by default")
  end)

  it("refuses other values", function()
    for setting, message in pairs({
      ["kernel.band=0"] = "kernel.band: expected a whole number from 1 to 64, got 0",
      ["kernel.band=65"] = "kernel.band: expected a whole number from 1 to 64, got 65",
      ["kernel.width=200"] = "kernel.width: expected 128, 192, 224 or 256, got 200",
      ["kernel.width=wide"] = 'kernel.width: expected 128, 192, 224 or 256, got "wide"',
      ["kernel.widht=128"] = 'did you mean "width"',
      ["kernel=8"] = "kernel: expected a table",
    }) do
      scratch:fails("tilemlp explain mlp.lua --set " .. setting, message)
    end
  end)

  it("reaches the macros, but not the fingerprint", function()
    for _, target in ipairs({ "cpu", "cuda" }) do
      local generate = "tilemlp generate mlp.lua --target " .. target
      scratch:succeeds(generate .. " -o a --set kernel.band=2 --set kernel.width=192")
      scratch:succeeds(generate .. " -o b")
      support.contains(scratch:read("a/mlp_spec.h"), "KERNEL_BAND 2\n", "KERNEL_WIDTH 192\n")
      support.contains(scratch:read("b/mlp_spec.h"), "KERNEL_BAND 8\n", "KERNEL_WIDTH 256\n")
      support.contains(scratch:read("a/mlp_program.c"), "fingerprint")
      assert.equal(scratch:read("a/mlp_program.c"), scratch:read("b/mlp_program.c"))
    end
  end)

  it("is stored only as far as it was given", function()
    scratch:succeeds("tilemlp generate mlp.lua --target cpu -o a --set kernel.band=8")
    support.contains(scratch:read("a/mlp_spec.lua"), "kernel = { band = 8 },")
    scratch:succeeds("tilemlp generate mlp.lua --target cpu -o b")
    assert.falsy(scratch:read("b/mlp_spec.lua"):find("kernel"))
    scratch:write("config.json", '{"model_type": "gpt2", "n_embd": 896}')
    assert.falsy(scratch:succeeds("tilemlp import config.json"):find("kernel"))
  end)
end)

-- It "builds" a self-check that knows the bundle's macros, such as 8x256.
local MAKE = [[#!/bin/sh
echo "$*" >>make.log
test -e broken && { echo "nvcc fatal"; exit 2; }
while [ "$1" != -C ]; do shift; done
key=$(sed -n 's/^#define LAYER_KERNEL_[A-Z]* //p' "$2/mlp_spec.h" | paste -sd x)
mkdir -p "$2/build"
{ echo '#!/bin/sh'; echo "key=$key"; cat check.sh; } >"$2/build/check"
chmod +x "$2/build/check"
]]

-- Each run uses up the first KEY=TIME line for its key, and takes 100 ms if there is none.
local CHECK = [[
echo "$key $*" >>check.log
time=$(sed -n "s/^$key=//p" times | head -n 1)
sed -i "0,/^$key=/{/^$key=/d}" times
test "$time" = wrong && { echo "  dx  3.0e-01  WRONG"; exit 1; }
printf 'mlp on cuda\n  time      %s ms, forward and backward\n' "${time:-100.00}"
]]

describe("tune", function()
  local TUNE = 'unset NVCC CUDA_VISIBLE_DEVICES; PATH="$PWD/bin:$PATH" TMPDIR="$PWD/tmp" '
  local function tune(times, options)
    scratch:write("times", times:gsub(" ", "\n") .. "\n")
    return TUNE .. "tilemlp tune mlp.lua " .. (options or "")
  end
  local function set_cards(script)
    scratch:write("bin/nvidia-smi", "#!/bin/sh\n" .. script .. "\n")
  end

  before_each(function()
    scratch:succeeds("mkdir bin tmp")
    set_cards("echo 'NVIDIA H100 80GB HBM3, 9.0'")
    scratch:write("bin/nvcc", "#!/bin/sh\n")
    scratch:write("bin/make", MAKE)
    scratch:write("check.sh", CHECK)
    scratch:succeeds("chmod +x bin/*")
  end)

  it("times each candidate under load, and advises only what differs", function()
    local output = scratch:succeeds(tune("16x256=98.00 8x224=96.00", "--tokens 512"))
    support.contains(output, "-2.0%", "-4.0%", "Add to the spec:", "  kernel = { width = 224 },")
    local runs = ""
    for key in ("8x256 4x256 16x256 8x224 8x192 8x256"):gmatch("%S+") do
      runs = runs .. key .. " --path fused --seconds 2 --tokens 512\n"
    end
    assert.equal(runs, scratch:read("check.log"))
    support.contains(scratch:read("make.log"), "CUDA_ARCH=90a")
    assert.equal("", scratch:succeeds("ls tmp"))
  end)

  it("takes a gain inside the noise for none", function()
    support.contains(scratch:succeeds(tune("4x256=99.70")), "The defaults are the best.")
    local drifting = scratch:succeeds(tune("8x256=98.00 8x256=102.00 4x256=97.00"))
    support.contains(drifting, "within 4.0% are noise", "The defaults are the best.")
  end)

  it("judges the spec's own choice", function()
    local own = "--set kernel.band=2 --set kernel.width=128"
    support.contains(scratch:succeeds(tune("2x128=90.2 4x256=90", own)), "kernel key is the best")
    support.contains(scratch:succeeds(tune("2x128=110", own)), "remove the spec's kernel key")
    support.contains(scratch:succeeds(tune("4x256=90", own)), "Replace", "kernel = { band = 4 },")
  end)

  it("keeps unsharded bundles in -o", function()
    scratch:succeeds(tune("", "-o 'a b' --set sharding=fsdp"))
    local stored = scratch:read("a b/band16-width256/mlp_spec.lua")
    support.contains(stored, "kernel = { band = 16, width = 256 }", 'sharding = "none"')
  end)

  it("fails on a wrong result or a failed build", function()
    scratch:fails(tune("4x256=wrong 16x256=95"), "WRONG", "{ band = 16 }", "Do not use band 4,")
    scratch:fails(tune("8x256=wrong"), "WRONG", "nothing to compare with")
    scratch:write("broken", "")
    scratch:fails(tune(""), "nvcc fatal", "did not build")
    assert.equal("", scratch:succeeds("ls tmp"))
  end)

  it("says why there is nothing to tune, before it builds", function()
    scratch:fails(tune("", "--set dtype=fp32"), "no fused path", "fp32")
    scratch:fails(tune("", "--set hidden=100"), "hidden size is not a multiple of 8")
    scratch:fails(tune("", "--set intermediate=100"), "intermediate size is not a multiple of 8")
    scratch:fails(TUNE .. "CUDA_VISIBLE_DEVICES= tilemlp tune mlp.lua", "hides every card")
    set_cards("echo 'NVIDIA A100-SXM4-80GB, 8.0'")
    scratch:fails(tune(""), "need a Hopper GPU, not this NVIDIA A100")
    set_cards("echo 'No devices were found'; exit 6")
    scratch:fails(tune(""), "nvidia-smi finds no card")
    assert.is_nil(scratch:read("make.log"))
  end)
end)

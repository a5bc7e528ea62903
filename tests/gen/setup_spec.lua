-- These never install anything. scripts/try-bare-debian does, on a machine that has nothing.
local support = require("tests.gen.support")

describe("make setup", function()
  local function needs(goal)
    return support.succeeds("make -n setup " .. goal .. " MAKE=true | grep scripts/setup")
  end

  it("lists what each goal runs and links with", function()
    support.contains(needs("run"), "libopenblas-dev", "luajit")
    support.contains(needs("test-gen"), "lua-busted", "lua5.4", "cmake", "luarocks", "g++")
    for _, goal in ipairs({ "cpu", "sanitize", "nvcc", "ranks", "model", "memcheck", "gpu" }) do
      support.contains(needs("test-" .. goal), "libcmocka-dev")
    end
    for _, goal in ipairs({ "test-ranks", "test-gpu-ranks", "bench-ranks", "lint" }) do
      support.contains(needs(goal), "libopenmpi-dev")
    end
  end)

  it("does not take a header or a command for the library that a build links with", function()
    local scratch = support.scratch()
    -- A compiler that has every header, as with libblas-dev, and none of these libraries.
    -- The real one must not see it on PATH: ccache would run it again, for ever.
    local refusal = 'case "$*" in *-lopenblas*|*-lcmocka*) exit 1;; esac\n'
    scratch:write("cc", "#!/bin/sh\n" .. refusal .. 'PATH=${PATH#*:}\nexec cc "$@"\n')
    scratch:write("mpicc", "#!/bin/sh\nexit 1\n")
    scratch:write("apt-get", "#!/bin/sh\n")
    scratch:write("apt-cache", "#!/bin/sh\nexit 1\n")
    scratch:write("sudo", "#!/bin/sh\n")
    scratch:succeeds("chmod +x *")
    local setup = "PATH=$PWD:$PATH CC=cc; export CC; cd " .. support.quote(support.root) .. "; "
    local output = scratch:fails(setup .. needs("test-ranks"), "still missing")
    scratch:remove()
    support.contains(output, "missing: libopenblas-dev libcmocka-dev libopenmpi-dev (")
  end)
end)

-- What was written for the last release keeps working: its specs, its bundles and its trainer.
local support = require("tests.gen.support")

local json = require("dkjson")

local RELEASE = "f97fa62"

local PROJECT = [[
cmake_minimum_required(VERSION 3.18)
project(trainer C)
add_subdirectory(vendored)
add_executable(trainer old/examples/trainer.c)
target_link_libraries(trainer PRIVATE tilemlp::byte_mlp)
]]

describe("the release " .. RELEASE, function()
  if support.shell("git cat-file -e " .. RELEASE .. ":bin/tilemlp") ~= 0 then
    return pending("skipped: this checkout has no history back to " .. RELEASE)
  end
  local scratch

  setup(function()
    scratch = support.scratch()
    local old = support.quote(scratch.path .. "/old")
    support.succeeds(("mkdir %s && git archive %s | tar -xC %s"):format(old, RELEASE, old))
  end)
  teardown(function()
    scratch:remove()
  end)

  it("has specs that read the same", function()
    for path in scratch:succeeds("ls old/specs/*.lua old/tests/specs/*.lua"):gmatch("%S+") do
      local before = json.decode(scratch:succeeds("old/bin/tilemlp explain --json " .. path))
      local now = scratch:explain(path)
      before.program, before.format = nil, nil
      for key, value in pairs(before) do
        assert.same(value, now[key], path .. ": " .. key)
      end
    end
  end)

  it("has bundles that are remade in place, with the same fingerprint", function()
    local list = "(cd %s && find . -type f -exec cksum {} + | sort)"
    for name, target in pairs({ gpt_oss_20b = "cpu", llama3_8b_fp8 = "cuda" }) do
      scratch:succeeds(("old/bin/tilemlp generate %s --target %s -o b"):format(name, target))
      local program = "b/" .. name .. "_program.c"
      local fingerprint = scratch:read(program):match("fingerprint = UINT64_C%((0x%x+)%)")
      local remake = "tilemlp generate b/" .. name .. "_spec.lua -o b"
      scratch:fails(remake .. " --check", "stale")
      scratch:succeeds(remake .. " && " .. remake .. " --check")
      support.contains(scratch:read(program), assert(fingerprint))

      scratch:succeeds(("tilemlp generate old/specs/%s.lua --target %s -o c"):format(name, target))
      assert.equal(scratch:succeeds(list:format("c")), scratch:succeeds(list:format("b")))
      scratch:succeeds("rm -r b c")
    end
  end)

  describe("has a trainer that builds against today's bundle", function()
    if not (support.has("mpicc") and support.has("cmake")) then
      return pending("skipped: the trainer's builds need mpicc and cmake")
    end
    local COMPILE = "mpicc -std=c11 -Ivendored -Ivendored/runtime old/examples/trainer.c "
    local LINK = " -lopenblas -pthread -lm -o trainer"

    setup(function()
      scratch:succeeds("tilemlp generate old/examples/byte_mlp.lua --target cpu -o vendored")
    end)

    local function trains(program)
      local run = "OPENBLAS_NUM_THREADS=1 " .. program .. " old/README.md 3 && rm " .. program
      local output = scratch:succeeds(run)
      local first, last = output:match("loss ([%d.]+).*loss ([%d.]+)")
      assert.is_true(first and tonumber(last) < tonumber(first), output)
    end

    it("by make", function()
      local archives = "build/libbyte_mlp.a build/libtilemlp_ranks.a build/libtilemlp.a"
      scratch:succeeds("make -sj2 -C vendored CFLAGS=-O0 " .. archives)
      scratch:succeeds(COMPILE .. archives:gsub("build/", "vendored/%0") .. LINK)
      trains("./trainer")
    end)

    it("by add_subdirectory", function()
      scratch:write("CMakeLists.txt", PROJECT)
      scratch:succeeds("cmake -S . -B build -DCMAKE_BUILD_TYPE=Debug && cmake --build build -j2")
      trains("build/trainer")
    end)

    it("from a list of sources", function()
      local layer = "vendored/byte_mlp_program.c vendored/byte_mlp_cpu.c "
      local runtime = "vendored/runtime/*.c vendored/runtime/ranks/*.c"
      scratch:succeeds(COMPILE .. layer .. runtime .. LINK)
      trains("./trainer")
    end)
  end)
end)

-- When TILEMLP_RUNTIME_VERSION changes, this becomes the first release with the new one.
local SAME_RUNTIME = "85b6268"

describe("a bundle of the release " .. SAME_RUNTIME, function()
  if support.shell("git cat-file -e " .. SAME_RUNTIME .. ":bin/tilemlp") ~= 0 then
    return pending("skipped: this checkout has no history back to " .. SAME_RUNTIME)
  end

  it("passes its check when linked with today's runtime, which has its version", function()
    local scratch = support.scratch()
    finally(function()
      scratch:remove()
    end)
    local extract = "git archive --prefix=old/ %s | tar -xC %s"
    support.succeeds(extract:format(SAME_RUNTIME, support.quote(scratch.path)))
    local generate = "tilemlp generate old/tests/specs/swiglu_fp32.lua --target cpu -o "
    scratch:succeeds("old/bin/" .. generate .. "then && " .. generate .. "now")
    local version = "#define TILEMLP_RUNTIME_VERSION (%d+)"
    assert.equal(
      assert(scratch:read("then/runtime/tilemlp.h"):match(version)),
      scratch:read("now/runtime/tilemlp.h"):match(version)
    )
    scratch:succeeds("make -sj2 -C then CFLAGS=-O0 && make -s -C now CFLAGS=-O0 build/libtilemlp.a")
    scratch:succeeds("cp now/build/libtilemlp.a then/build && make -s -C then CFLAGS=-O0 check")
  end)
end)

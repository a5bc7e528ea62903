local support = require("tests.gen.support")

local TRAINER = [[
/* Stands in for a trainer that vendors the bundles `first` and `second`. Valid C and C++. */
#include "first.h"
#include "second.h"

#include <stdio.h>

typedef tilemlp_status create_function(const tilemlp_config *, tilemlp_context **);

/* Prints the layer's output with every size and weight 1, and the input 3. */
static bool report(create_function *create, tilemlp_config config) {
  static const float one = 1.0F;
  static const float x = 3.0F;
  static char workspace[1 << 20];
  float y = 0.0F;
  tilemlp_context *context = NULL;
  tilemlp_plan *plan = NULL;
  tilemlp_plan_options options = TILEMLP_INIT(tilemlp_plan_options);
  options.tokens = 1;
  tilemlp_args args = TILEMLP_INIT(tilemlp_args);
  args.x = &x;
  args.y = &y;
  args.weights[TILEMLP_UP] = &one;
  args.workspace = workspace;
  args.workspace_bytes = sizeof workspace;

  tilemlp_status status = create(&config, &context);
  if (status.code == TILEMLP_OK) status = tilemlp_plan_create(context, &options, &plan);
  if (status.code == TILEMLP_OK) status = tilemlp_forward(plan, &args);
  printf("%g%s\n", y, status.message);
  tilemlp_plan_destroy(plan);
  tilemlp_destroy(context);
  return status.code == TILEMLP_OK;
}

int main(void) {
  return !(report(first_create, first_config(0)) && report(second_create, second_config(0)));
}
]]

local PROJECT = [[
cmake_minimum_required(VERSION 3.18)
project(trainer C)
add_subdirectory(first)
add_subdirectory(second)
add_executable(trainer trainer.c)
target_link_libraries(trainer PRIVATE tilemlp::first tilemlp::second)
]]

describe("two vendored bundles", function()
  local INCLUDES = " -Ifirst -Isecond -Ifirst/runtime "
  local LIBRARIES = " -lopenblas -pthread -lm -o trainer && ./trainer"
  local OUTPUT = "3\n9\n"
  local scratch

  setup(function()
    scratch = support.scratch()
    local keys =
      'hidden = 1, intermediate = 1, dtype = "fp32", gated = false, ties = { down = "up" }'
    scratch:write("mlp.lua", support.spec(keys))
    scratch:write("trainer.c", TRAINER)
    scratch:write("CMakeLists.txt", PROJECT)
    for name, activation in pairs({ first = "relu", second = "relu2" }) do
      local command =
        "tilemlp generate mlp.lua --target cpu -o %s --set name=%s --set activation=%s"
      scratch:succeeds(command:format(name, name, activation))
    end
  end)
  teardown(function()
    scratch:remove()
  end)

  it("build by make without warnings, and link into C++ with one runtime", function()
    local make = "make -sj2 CFLAGS='-Wall -Wextra -Werror' -C "
    scratch:succeeds(make .. "first && " .. make .. "second build/libsecond.a")
    local archives = "first/build/libfirst.a second/build/libsecond.a first/build/libtilemlp.a"
    local compile = "c++ -Wall -Wextra -Werror -x c++ trainer.c -x none"
    assert.equal(OUTPUT, scratch:succeeds(compile .. INCLUDES .. archives .. LIBRARIES))
  end)

  it("build from a list of sources", function()
    local sources = "trainer.c first/*_program.c second/*_program.c */*_cpu.c first/runtime/*.c"
    assert.equal(OUTPUT, scratch:succeeds("cc -std=c11" .. INCLUDES .. sources .. LIBRARIES))
  end)

  it("build by add_subdirectory", function()
    if not support.has("cmake") then
      return pending("skipped: cmake is not installed")
    end
    scratch:succeeds("cmake -S . -B build -DCMAKE_BUILD_TYPE=Debug")
    scratch:succeeds("cmake --build build -j2 --target trainer first_check")
    assert.equal(OUTPUT, scratch:succeeds("build/trainer"))
  end)

  it("are joined by one of any other kind, on the same runtime", function()
    for _, keys in ipairs({
      'name = "lora", adapter = { rank = 2 }, weights = "nf4"',
      'name = "dense", experts = { count = 2, top_k = 1 }',
      'name = "fp8", compute = "fp8", intermediate = 32',
    }) do
      scratch:write("other.lua", support.spec(keys))
      scratch:succeeds("tilemlp generate other.lua --target cpu -o third")
      scratch:succeeds("cc -fsyntax-only -Ithird -Ifirst/runtime third/*.c && rm -r third")
    end
  end)

  it("do not compile against another version of the runtime", function()
    scratch:succeeds("cp -R first/runtime other")
    scratch:succeeds("sed -i 's/define TILEMLP_RUNTIME_VERSION .*/&000/' other/tilemlp.h")
    for _, source in ipairs({ "trainer.c", "second/second_program.c" }) do
      scratch:fails("cc -fsyntax-only -Ifirst -Isecond -Iother " .. source, "needs tilemlp runtime")
    end
  end)
end)

describe("a trainer's floating-point flags", function()
  local PRINTER = [[
#include "mlp.h"

#include <stdio.h>

enum { TOKENS = 9, SIZE = 16 * 24 };

/* Writes the bytes of y and dx, from inputs that no flag can round. */
int main(void) {
  static float inputs[5][SIZE], outputs[2][TOKENS * 16];
  static char workspace[1 << 20];
  for (int i = 0; i < 5 * SIZE; i++) inputs[i / SIZE][i % SIZE] = (i * 7919 % 1021 - 510) / 1024.0F;
  tilemlp_config config = mlp_config(0);
  tilemlp_context *context;
  tilemlp_plan *plan;
  tilemlp_plan_options options = TILEMLP_INIT(tilemlp_plan_options);
  options.tokens = TOKENS;
  options.dx = TILEMLP_FP32;
  tilemlp_args args = TILEMLP_INIT(tilemlp_args);
  args.x = inputs[0], args.dy = inputs[1], args.y = outputs[0], args.dx = outputs[1];
  args.weights[TILEMLP_GATE] = inputs[2];
  args.weights[TILEMLP_UP] = inputs[3];
  args.weights[TILEMLP_DOWN] = inputs[4];
  args.workspace = workspace, args.workspace_bytes = sizeof workspace;
  return mlp_create(&config, &context).code || tilemlp_plan_create(context, &options, &plan).code ||
         tilemlp_forward(plan, &args).code || tilemlp_backward(plan, &args).code ||
         !fwrite(outputs, sizeof outputs, 1, stdout);
}
]]

  it("change no bit of a result on the CPU", function()
    local scratch = support.scratch()
    finally(function()
      scratch:remove()
    end)
    scratch:write("mlp.lua", support.spec('dtype = "fp32", activation = "gelu"'))
    scratch:write("printer.c", PRINTER)
    scratch:succeeds("tilemlp generate mlp.lua -o b --target cpu --no-check")
    local build = "cc %s -Ib -Ib/runtime printer.c b/*.c b/runtime/*.c -lopenblas -pthread -lm"
    scratch:succeeds(build:format("-std=c11") .. " && ./a.out > exact")
    local fast = "-O2 -fopenmp-simd -march=native -ffast-math -fassociative-math -freciprocal-math"
    scratch:succeeds(build:format(fast) .. " && ./a.out > fast && cmp exact fast")
  end)
end)

describe("the cpu target under GCC", function()
  if not support.has("gcc") then
    return pending("skipped: gcc is not on PATH")
  end

  it("has every simd loop vectorised, whichever functions the activation calls", function()
    local scratch = support.scratch()
    finally(function()
      scratch:remove()
    end)
    local formula = "function(g, u) return max(min(erf(g), tanh(u)), sigmoid(g)) "
      .. "+ log(2 + exp(u)) * softplus(g) end"
    scratch:write("mlp.lua", support.spec('dtype = "bf16", bias = true, activation = ' .. formula))
    scratch:succeeds("tilemlp generate mlp.lua -o b --target cpu --no-check")
    local report = scratch:succeeds('make -C b CC=gcc CFLAGS="-O3 -fopt-info-vec-optimized"')

    -- GCC names any one line of a loop, so each pragma is credited with the lines up to the next.
    local loops, number = {}, 0
    for line in scratch:read("b/mlp_cpu.c"):gmatch("(.-)\n") do
      number = number + 1
      if line == "#pragma omp simd" then
        loops[#loops + 1] = { line = number }
      elseif #loops > 0 and report:find("mlp_cpu%.c:" .. number .. ":%d+: optimized: loop vec") then
        loops[#loops].is_vectorised = true
      end
    end
    assert.is_true(#loops >= 2)
    for _, loop in ipairs(loops) do
      assert(loop.is_vectorised, "the loop at line " .. loop.line .. " is scalar")
    end
  end)
end)

describe("a trainer's own nvcc command", function()
  if not support.has("nvcc") then
    return pending("skipped: nvcc is not on PATH")
  end
  local NVCC = "nvcc -std=c++17 -Werror=all-warnings -Ib -Ib/runtime -ptx b/mlp_cuda.cu "
  local scratch
  before_each(function()
    scratch = support.scratch()
  end)
  after_each(function()
    scratch:remove()
  end)

  it("is told what plain sm_90 loses, and goes on", function()
    scratch:write("mlp.lua", support.spec())
    scratch:succeeds("tilemlp generate mlp.lua -o b --target cuda")
    support.contains(scratch:succeeds(NVCC .. "-arch=sm_90"), "loses the fused kernels")
  end)

  it("gives the same code under --use_fast_math --ftz=false", function()
    local formula = "function(g, u) return log(1 + exp(g)) * erf(u) + tanh(g) / (2 + u * u) end"
    scratch:write("mlp.lua", support.spec('dtype = "fp32", activation = ' .. formula))
    scratch:succeeds("tilemlp generate mlp.lua -o b --target cuda")
    scratch:succeeds(NVCC .. "-arch=sm_80 -o exact")
    scratch:succeeds(NVCC .. "-arch=sm_80 -o fast --use_fast_math --ftz=false")
    scratch:succeeds("sed -i /_GLOBAL__N/d exact fast && cmp exact fast")
  end)
end)

describe("an installation", function()
  local scratch
  before_each(function()
    scratch = support.scratch()
    local files = "bin gen runtime scripts specs templates *.rockspec"
    support.succeeds(
      ("mkdir %s/clone && cp -R %s %s/clone"):format(scratch.path, files, scratch.path)
    )
  end)
  after_each(function()
    scratch:remove()
  end)

  it("by the script runs with the clone gone, among spaces and quotes", function()
    scratch:succeeds([[clone/scripts/install "$PWD/it's here" && rm -rf clone && mkdir 'my work']])
    local run = [["../it's here/bin/tilemlp" run gpt2 --set hidden=24 --set intermediate=40]]
    local options = " --tokens 33 --target cpu"
    local output = scratch:succeeds('cd "my work"; CFLAGS=-O0 TMPDIR=$PWD ' .. run .. options)
    support.contains(output, "33 tokens", "scratch")
    assert.equal("", scratch:succeeds("ls -A 'my work'"))
  end)

  it("by luarocks generates the same bundle with the clone gone", function()
    if not support.has("luarocks") then
      return pending("skipped: luarocks is not installed")
    end
    scratch:succeeds("tilemlp generate clone/specs/gpt_oss_20b.lua -o 'a b' --target cpu")
    scratch:succeeds('tree=$PWD/rocks; cd clone; luarocks make --deps-mode=none --tree "$tree"')
    scratch:succeeds("rm -rf clone; rocks/bin/tilemlp generate gpt_oss_20b -o 'a b' --check")
  end)
end)

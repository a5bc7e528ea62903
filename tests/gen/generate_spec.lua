local support = require("tests.gen.support")

local folder = require("tilemlp.cli.folder")

describe("tilemlp generate", function()
  local scratch
  before_each(function()
    scratch = support.scratch()
    scratch:write("mlp.lua", support.spec())
    scratch:succeeds("tilemlp generate mlp.lua -o b --target cpu")
  end)
  after_each(function()
    scratch:remove()
  end)

  local function snapshot()
    return scratch:succeeds("find b -type f -exec cksum {} + | sort")
  end

  it("writes the same bytes on LuaJIT and Lua 5.4", function()
    local formula = "function(g, u) return gelu(g / 3) * u ^ 3 + 1.001953125 * erf(0.3) * u end"
    scratch:write("custom.lua", support.spec("hidden = 64 / 2, activation = " .. formula))
    local each = [[
      for spec in custom.lua %s/specs/*.lua; do for target in cpu cuda; do
        %s %s generate "$spec" --target $target --set keep=1GB -o "%s/${spec##*/}-$target" || exit
      done; %s %s explain --json "$spec" >> %s/explained || exit; done]]
    for _, lua in ipairs({ "luajit", "lua5.4" }) do
      local root, command = support.quote(support.root), support.tilemlp
      scratch:succeeds(each:format(root, lua, command, lua, lua, command, lua))
    end
    scratch:succeeds("diff -r luajit lua5.4")
  end)

  it("is remade by the command that the bundle carries, from anywhere", function()
    scratch:succeeds("tilemlp generate gpt_oss_20b --set tile.budget=1.5GB -o c --target cpu")
    local command = scratch:read("c/gpt_oss_20b_spec.lua"):match("%-%-   (tilemlp[^\n]*)")
    scratch:succeeds("mv c moved; cd moved; " .. command .. " --check")
    scratch:succeeds("cd moved; sed -i 's/bias = true/bias = false/' gpt_oss_20b_spec.lua")
    scratch:fails("cd moved; " .. command .. " --check", "stale")
    scratch:succeeds("cd moved; " .. command .. " && " .. command .. " --check")
  end)

  it("gives the FP8 files and remarks to an FP8 bundle alone", function()
    for target, ending in pairs({ cpu = "cpu.c", cuda = "cuda.cu" }) do
      local generate = "tilemlp generate mlp.lua -o b --target " .. target
      scratch:succeeds(generate .. " --set compute=fp8 --set intermediate=32")
      support.contains(scratch:read("b/mlp_" .. ending), "fp8/recipe.h", "fp8/cast.")
      scratch:succeeds("cc -fsyntax-only -xc b/runtime/tilemlp_fp8.h")
      support.contains(scratch:read("b/mlp.h"), "products are in FP8")
      support.contains(scratch:read("b/README.md"), "products are in FP8")
      scratch:succeeds(generate)
      assert.equal("", scratch:succeeds("find b -type f -name '*fp8*'"))
      assert.falsy((scratch:read("b/mlp.h") .. scratch:read("b/README.md")):find("FP8"))
    end
  end)

  it("--check names what is stale, and writes nothing", function()
    scratch:succeeds("tilemlp generate mlp.lua -o b --check; rm b/mlp.h; echo >> b/Makefile")
    local before = snapshot()
    local check = "tilemlp generate mlp.lua -o b --check --set hidden=8"
    scratch:fails(check, "missing   mlp.h", "edited    Makefile", "outdated  mlp_program.c")
    assert.equal(before, snapshot())
    scratch:fails("tilemlp generate mlp.lua -o absent --check", "stale")
    scratch:succeeds("test ! -e absent")
  end)

  it("rewrites only what changed", function()
    scratch:succeeds("find b -type f -exec touch -d 2001-01-01 {} +")
    scratch:succeeds("tilemlp generate mlp.lua -o b --set tile.rows=4")
    local changed = scratch:succeeds("find b -type f -newermt 2002-01-01 | LC_ALL=C sort")
    assert.equal("b/mlp_program.c\nb/mlp_spec.lua\nb/tilemlp.manifest\n", changed)
  end)

  it("never overwrites a file that it did not write", function()
    scratch:succeeds("mkdir mine; echo precious > mine/Makefile")
    scratch:fails(
      "tilemlp generate mlp.lua -o mine --force",
      "mine/Makefile: tilemlp did not write"
    )
    assert.equal("Makefile\nprecious\n", scratch:succeeds("ls -A mine; cat mine/Makefile"))
  end)

  it("overwrites an edit only when forced", function()
    scratch:succeeds("echo '/* mine */' >> b/mlp.h")
    scratch:fails("tilemlp generate mlp.lua -o b", "b/mlp.h: edited")
    scratch:succeeds("tilemlp generate mlp.lua -o b --force && ! grep mine b/mlp.h")
  end)

  it("removes its own leftovers and no others", function()
    scratch:succeeds("echo a > b/notes; echo b > b/runtime/mine.c; echo c >> b/mlp_formula.h")
    scratch:succeeds("tilemlp generate mlp.lua -o b --set name=other")
    scratch:succeeds("cd b; ls notes runtime/mine.c mlp_formula.h other.h && test ! -e mlp.h")
  end)

  it("leaves the old bundle whole when a write fails", function()
    local before = snapshot()
    local full_disk = "trap '' XFSZ; ulimit -f 4; "
    scratch:fails(full_disk .. "tilemlp generate mlp.lua -o b --set name=other", "too large")
    assert.equal(before, snapshot())
  end)

  it("leaves the old bundle whole when a rename fails", function()
    local before = snapshot()
    assert.has_error(function()
      folder.apply(scratch.path .. "/b", {
        { file = "mlp.h", contents = "new", state = "outdated" },
        { file = "Makefile", state = "obsolete" },
        { file = "vanished", contents = "new", state = "outdated" },
      })
    end)
    assert.equal(before, snapshot())
  end)

  it("writes C that clang-format leaves alone", function()
    if not support.has("clang-format-22") then
      return pending("skipped: clang-format-22 is not installed")
    end
    local style = support.quote("--style=file:" .. support.root .. "/.clang-format")
    local names =
      { "gemma2_2b", "gpt_oss_20b", "falcon_h1_0_5b", "gpt2", "phi3_mini", "llama3_8b_fp8" }
    for _, name in ipairs(names) do
      scratch:succeeds("tilemlp generate --target cpu -o " .. name .. " " .. name)
      local files = name .. "/" .. name .. ".h " .. name .. "/*_*.h " .. name .. "/*_program.c"
      scratch:succeeds("clang-format-22 --dry-run --Werror " .. style .. " " .. files)

      -- The generator lays the passes and the tables out itself.
      assert.is_nil(scratch:read(name .. "/" .. name .. "_program.c"):match(("[^\n]"):rep(101)))
    end
  end)

  it("names the cause of a bad command line", function()
    scratch:fails("tilemlp generate absent.lua", "absent.lua: No such file")
    scratch:fails("tilemlp generate b", "b/config.json: No such file")
    scratch:fails("tilemlp generate mlp.lua --target cdua", 'did you mean "cuda"?')
    scratch:fails("tilemlp generate mlp.lua --set bias", "expected KEY=VALUE")
    scratch:fails("tilemlp generate mlp.lua -o mlp.lua", "mlp.lua: is not a folder")
    scratch:fails("tilemlp generate llama3_8", 'did you mean "llama3_8b"?', "gpt2_llmc")
    scratch:fails("tilemlp import mlp.lua", "is a spec already")
    scratch:fails("tilemlp run mlp.lua --tokens -3", "--tokens")
    scratch:fails("tilemlp run mlp.lua --ranks 2", "needs a sharded spec")
  end)

  it("takes a config whose activation is unknown, once --set gives one", function()
    local sizes = '"hidden_size": 8, "intermediate_size": 16'
    scratch:write("config.json", '{"model_type": "llama", "hidden_act": "selu", ' .. sizes .. "}")
    scratch:fails("tilemlp import .", 'hidden_act: "selu" is not built in')
    local spec = scratch:explain(". --set 'activation=function(x) return x * tanh(x) end'")
    assert.same({ "custom", 16 }, { spec.activation, spec.intermediate })
  end)

  it("has examples in its help, and one version everywhere", function()
    support.contains(scratch:succeeds("tilemlp generate --help"), "Examples:", "--check")
    local version = scratch:succeeds("tilemlp --version"):match("^tilemlp (%S+)\n$")
    support.contains(scratch:read("b/runtime/tilemlp.h"), 'TILEMLP_VERSION "' .. version .. '"')
    support.succeeds("test -f tilemlp-" .. version .. "-1.rockspec")
  end)
end)

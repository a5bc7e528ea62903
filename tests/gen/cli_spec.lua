-- The command line in awkward surroundings.
local support = require("tests.gen.support")

describe("the command line", function()
  local scratch
  before_each(function()
    scratch = support.scratch()
    scratch:write("mlp.lua", support.spec())
  end)
  after_each(function()
    scratch:remove()
  end)

  local function write_config(folder, hidden)
    scratch:succeeds("mkdir -p " .. folder)
    local config = '{"model_type": "llama", "hidden_size": %d, "intermediate_size": 8}'
    scratch:write(folder .. "/config.json", config:format(hidden))
  end

  it("says that it does not download a model of the Hub", function()
    for _, id in ipairs({
      "Qwen/Qwen2.5-0.5B",
      "https://huggingface.co/Qwen/Qwen2.5-0.5B/tree/main",
    }) do
      scratch:fails("tilemlp run " .. id, "Hub id", "hf download Qwen/Qwen2.5-0.5B config.json")
    end
    scratch:fails("tilemlp run bert-base-uncased", "hf download bert-base-uncased")
    assert.falsy(scratch:fails("mkdir models; tilemlp run models/absent", "No such"):find("Hub"))
  end)

  it("finds the config in a folder of the Hub's cache", function()
    write_config("models--a--b/snapshots/01", 16)
    assert.equal(16, scratch:explain("models--a--b").hidden)
    write_config("models--a--b/snapshots/ab", 32)
    scratch:fails("tilemlp import models--a--b", "snapshots/01/config.json", "ab/config.json")
    scratch:succeeds("mkdir models--a--b/refs; printf ab > models--a--b/refs/main")
    assert.equal(32, scratch:explain("models--a--b/").hidden)
  end)

  it("points from an adapter, or from weights, to the model's config", function()
    scratch:succeeds("mkdir lora; touch model.safetensors")
    scratch:write("lora/adapter_config.json", '{"base_model_name_or_path": "a/b", "r": 8}')
    scratch:fails("tilemlp import lora", "is a PEFT adapter", "which is a/b")
    scratch:fails("tilemlp run lora/adapter_config.json", "is a PEFT adapter", "which is a/b")
    scratch:fails("tilemlp run model.safetensors", "is a file of weights")
  end)

  it("takes a shipped spec's name beside a bundle of that name", function()
    scratch:succeeds("tilemlp generate gpt2 --target cpu -o gpt2 && tilemlp generate gpt2 -o gpt2")
  end)

  it("lets generators that share a folder take turns", function()
    scratch:succeeds("tilemlp generate mlp.lua -o old --target cuda")
    for _, names in ipairs({ "q q q q", "q q q q", "p q r s" }) do
      local output = scratch:succeeds([[rm -rf b; cp -R old b
        for name in ]] .. names .. [[; do
          (tilemlp generate mlp.lua -o b --set name=$name >/dev/null || echo failed) &
        done; wait]])
      assert.equal("", output)
      local last = "tilemlp generate b/?_spec.lua --target cuda -o fresh"
      scratch:succeeds("rm -rf fresh; " .. last .. " && diff -r fresh b")
    end
  end)

  it("ends on Ctrl-C with one line, and leaves no temporary folder", function()
    -- This make presses the keys, for the whole process group: in the build, then in the check.
    local check = 'mkdir "$3/build"; printf "#!/bin/sh\\nkill -INT 0" > "$3/build/check"'
    for _, make in ipairs({ "kill -INT 0", check .. '; chmod +x "$3/build/check"' }) do
      scratch:write("make", "#!/bin/sh\n" .. make .. "\n")
      scratch:succeeds("chmod +x make; mkdir -p tmp")
      for _, lua in ipairs({ "luajit", "lua5.4" }) do
        local run = "PATH=$PWD:$PATH TMPDIR=$PWD/tmp setsid -w env --default-signal=INT "
        local line = run .. lua .. " " .. support.tilemlp .. " run mlp.lua --target cpu"
        assert.same({ 130, "tilemlp: interrupted\n" }, { support.shell(scratch:line(line)) })
        assert.equal("", scratch:succeeds("ls -A tmp"))
      end
    end
  end)

  it("names a folder that is read-only, noexec or full", function()
    scratch:succeeds("mkdir disk")
    local function on_disk(options, line)
      local mount = "mount -t tmpfs -o " .. options .. " none disk && cd disk && "
      return "unshare --map-root-user --mount sh -c " .. support.quote(mount .. line)
    end
    if support.shell(scratch:line(on_disk("ro", "true"))) ~= 0 then
      return pending("skipped: this machine does not let a test mount a file system")
    end
    support.contains(scratch:succeeds(on_disk("ro", "tilemlp explain gpt2")), "hidden = 768")
    scratch:fails(on_disk("ro", "tilemlp generate gpt2"), "Read-only file system", "with -o")
    local run = "CFLAGS=-O0 TMPDIR=$PWD tilemlp run ../mlp.lua --target cpu"
    scratch:fails(on_disk("noexec", run), "noexec", "TMPDIR")
    scratch:fails(on_disk("size=16k", run), "cannot update", "No space left on device")
    local fill = "tilemlp generate ../mlp.lua --target cpu -o b; cat /dev/zero >rest 2>&-; "
    scratch:fails(on_disk("size=2m", fill .. run .. " -o b"), "The disk is full")
  end)
end)

describe("the compiler, in a program that has set a locale", function()
  it("writes the same bytes and messages, and leaves the locale as it was", function()
    local scratch = support.scratch()
    -- Turkish has a decimal comma, its own order of letters, and another capital for i.
    if support.shell(scratch:line("localedef -i tr_TR -f ISO-8859-9 ./tr")) ~= 0 then
      scratch:remove()
      return pending("skipped: the sources of locales are not installed")
    end
    local keys = 'name = "tiny", output_scale = 0.3, keep = "1.5 GiB", tile = { rows = 8 }, '
    local formula = "activation = function(x) return 0.8944 * relu(x) ^ 2 - 0.4472 * gelu(x) end"
    scratch:write("mlp.lua", support.spec(keys .. 'layout = "INTERLEAVED", ' .. formula))
    scratch:write(
      "host.lua",
      [[
      local root, name = ...
      package.path = root .. "/gen/?.lua;" .. root .. "/gen/?/init.lua;" .. package.path
      local system = require("tilemlp.cli.system")
      local sources, source = system.read_sources(root), system.read("mlp.lua")
      assert(os.setlocale(name))
      local tilemlp = require("tilemlp")
      local files = assert(tilemlp.generate(assert(tilemlp.load(source)), "cuda", sources))
      print(select(2, tilemlp.load(source, { set = { "hidden=0.5", "activation=Quick" } })))
      assert(os.setlocale() == name and os.setlocale("C"))
      for _, path in ipairs(require("tilemlp.text").sorted_keys(files)) do
        print(path, files[path])
      end]]
    )
    local host = "LOCPATH=$PWD %s host.lua " .. support.quote(support.root) .. " %s"
    local expected = scratch:succeeds(host:format("luajit", "C"))
    support.contains(expected, "0.8944", "got 0.5")
    for _, lua in ipairs({ "luajit", "lua5.4" }) do
      assert.is_true(expected == scratch:succeeds(host:format(lua, "tr")), lua)
    end
    scratch:remove()
  end)
end)

rockspec_format = "3.0"
package = "tilemlp"
version = "0.1.0-1"

-- Run `luarocks make` in a checkout.
source = { url = "git+file://." }

description = {
  summary = "Compiles a transformer's MLP into tiled C or CUDA",
  detailed = "The command runs on LuaJIT or Lua 5.4. Its output builds without Lua.",
}

supported_platforms = { "unix" }

dependencies = { "lua >= 5.1", "argparse >= 0.7", "dkjson >= 2.5" }

-- The command finds its modules and its templates beside itself, as it does in a checkout.
build = {
  type = "none",
  install = { bin = { tilemlp = "bin/tilemlp" } },
  copy_directories = { "gen", "runtime", "specs", "templates" },
}

-- What LuaJIT and Lua 5.4 have in common.
std = "min"
max_line_length = 100
exclude_files = { ".tools", "build", "out" }

files["tests/gen"] = { std = "+busted" }

-- What a spec's activation may call.
local formula = {
  read_globals = {
    "exp", "log", "tanh", "erf", "sigmoid", "min", "max", "clamp",
    "silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2",
  },
}
files["specs"] = formula
files["tests/specs"] = formula
files["examples"] = formula

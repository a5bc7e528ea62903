-- The command line: its options, its help, and its exit status.
local argparse = require("argparse")
local commands = require("tilemlp.cli.commands")
local system = require("tilemlp.cli.system")
local text = require("tilemlp.text")
local tilemlp = require("tilemlp")
local values = require("tilemlp.spec.values")

local EXAMPLES = [[
Examples:
   tilemlp run smollm2_135m                         check and time a shipped spec
   tilemlp run models/Llama-3.2-1B --tokens 512     likewise, a model's MLP
   tilemlp run models/Qwen3-30B-A3B --experts       likewise, its routed experts
   tilemlp import models/Llama-3.2-1B > mlp.lua     start a spec from its config.json
   tilemlp explain mlp.lua --set tile.rows=512      show the spec and its program
   tilemlp tune mlp.lua --tokens 16384              find its fastest kernels on this GPU
   tilemlp generate mlp.lua -o vendor/mlp           write a bundle; make -C vendor/mlp builds it
   tilemlp generate mlp.lua -o vendor/mlp --check   fail if that bundle is stale]]

local INPUTS = {
  SPEC = "A Lua spec, a config.json, a model's folder, or a shipped spec's name.",
  CONFIG = "A config.json, or the model's folder.",
}

--- The lines of EXAMPLES that use `command`.
---@param command string
---@return string
local function examples_of(command)
  local lines = { "Examples:" }
  for line in EXAMPLES:gmatch("   tilemlp " .. command .. "[^\n]*") do
    lines[#lines + 1] = line
  end
  return table.concat(lines, "\n")
end

--- An argparse converter that checks an option with one of the spec's readers.
---@param option string
---@param read tilemlp.Reader
---@return fun(word: string): string?, string?
local function checked(option, read)
  return function(word)
    local value, problem = read(word)
    return type(value) == "number" and text.number(value) or value,
      problem and option .. ": " .. problem
  end
end

--- A path that no tool can take for an option.
---@type tilemlp.Reader
local function read_folder(path)
  if path == "" then
    return values.expected("a folder", path)
  end
  return (path:gsub("^%-", "./-"):gsub("(.)/+$", "%1"))
end

---@return table
local function new_parser()
  local parser = argparse("tilemlp", "Compiles a transformer's MLP into tiled C or CUDA.", EXAMPLES)
  parser:command_target("command"):help_max_width(100):usage_max_width(100)
  parser:flag("--version", "Show the version and exit."):action(function()
    print("tilemlp " .. tilemlp.version)
    os.exit(0)
  end)

  local function add_command(name, summary, what)
    local command = parser:command(name, summary, examples_of(name))
    command:argument("spec", INPUTS[what or "SPEC"]):argname(what or "SPEC")
    command
      :option("--set", "Override a key, as in tile.rows=512. May be repeated.")
      :argname("KEY=VALUE")
      :count("*")
    command:flag("--experts", "Take a config's routed experts, as one layer.")
    return command
  end
  local function add_output_options(command, help)
    command:option("-o --output", help):argname("DIR"):convert(checked("-o", read_folder))
    command:flag("--force", "Overwrite generated files that were edited since.")
  end
  local function add_bundle_options(command, output_help)
    add_output_options(command, output_help)
    command
      :option("--target", "Default: cuda where there is a GPU and nvcc, else cpu.")
      :argname("cpu|cuda")
      :convert(checked("--target", values.choice({ "cpu", "cuda" }, { gpu = "cuda" })))
  end
  local function add_tokens_option(command, help)
    command:option("--tokens", help):argname("N"):convert(checked("--tokens", values.count(2 ^ 40)))
  end

  local generate = add_command("generate", "Write a bundle: C or CUDA that builds without Lua.")
  add_bundle_options(generate, "The bundle's folder. Default: out/NAME-TARGET.")
  generate:flag("--check", "Write nothing; fail if the bundle is not what would be written.")
  generate:mutex(
    generate:flag("--no-check", "Leave the self-check out. The bundle remembers this."),
    generate:flag("--self-check", "Put the self-check back.")
  )

  local run = add_command("run", "Generate, build, check against float64, and time.")
  add_bundle_options(run, "Keep the bundle and its build here. Default: a temporary folder.")
  add_tokens_option(run, "How many tokens. Default: what takes a few seconds.")
  run
    :option("--ranks", "How many processes, for a sharded spec.")
    :argname("N")
    :convert(checked("--ranks", values.count(1024)))
  run
    :option("--path", "Force the fused kernels, or cuBLAS and CBLAS.")
    :argname("auto|fused|library")
    :convert(checked("--path", values.choice({ "auto", "fused", "library" })))
  run
    :option("--routing", "How tokens are spread over experts. Default: even.")
    :argname("even|uneven")
    :convert(checked("--routing", values.choice({ "even", "uneven" })))

  local tune = add_command("tune", "Time kernel configurations on this GPU, and name the best.")
  add_output_options(tune, "Keep the candidates' bundles here. Default: a temporary folder.")
  add_tokens_option(tune, "How many tokens a step has. Default: 32768.")

  local explain = add_command("explain", "Show the spec with its defaults, and its program.")
  explain:flag("--json", "Print JSON.")
  local stages = { "model", "precision", "fuse", "allocate", "emit" }
  explain
    :option("--stage", "Print only the program, as it is after this stage of the compiler.")
    :argname(table.concat(stages, "|"))
    :convert(checked("--stage", values.choice(stages)))
  explain
    :option("--target", "The target that the last three stages are for. Default: cuda.")
    :argname("cpu|cuda")
    :convert(checked("--target", values.choice({ "cpu", "cuda" })))

  add_command("import", "Print the Lua spec for a Hugging Face config.json.", "CONFIG")
  return parser
end

---@param words string[] the command line, without the program's name
---@param root string the folder that holds templates/ and runtime/
---@return integer status
return function(words, root)
  local arguments = new_parser():parse(words[1] and words or { "--help" })
  arguments.root = root
  local ok, problem = pcall(commands[arguments.command], arguments)
  if ok and not io.stdout:flush() then
    ok, problem = false, { message = "cannot write to standard output" }
  end
  if not ok then
    local known = type(problem) == "table" and problem.message
    if (known or tostring(problem)):sub(-#system.INTERRUPTED) == system.INTERRUPTED then
      io.stderr:write("tilemlp: interrupted\n")
      return 130
    end
    io.stderr:write(known or ("tilemlp: " .. tostring(problem)), "\n")
  end
  return ok and 0 or 1
end

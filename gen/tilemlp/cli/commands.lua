-- What each command does. A command returns if it worked, and calls system.fail if not.
local build = require("tilemlp.cli.build")
local equation = require("tilemlp.model.equation")
local explain = require("tilemlp.emit.explain")
local input = require("tilemlp.cli.input")
local json = require("dkjson")
local kernel = require("tilemlp.kernel")
local lock = require("tilemlp.cli.lock")
local schema = require("tilemlp.spec.schema")
local sharding = require("tilemlp.sharding")
local system = require("tilemlp.cli.system")
local text = require("tilemlp.text")
local tilemlp = require("tilemlp")
local tune = require("tilemlp.cli.tune")
local write_spec = require("tilemlp.spec.write")

---@class tilemlp.Arguments
---@field command string
---@field root string the installation's folder
---@field spec string
---@field set string[]
---@field output? string
---@field target? "cpu"|"cuda"
---@field check? boolean
---@field no_check? boolean
---@field self_check? boolean
---@field force? boolean
---@field json? boolean
---@field stage? string
---@field tokens? string
---@field ranks? string
---@field path? string
---@field experts? boolean
---@field routing? "even"|"uneven"

---@type table<string, fun(arguments: tilemlp.Arguments)>
local commands = {}

---@param spec tilemlp.Spec
---@param path string
---@param arguments tilemlp.Arguments
local function generate_into(spec, path, arguments)
  local target = build.choose_target(arguments)
  local changes = build.changes(spec, target, path, arguments)
  if #changes == 0 then
    print(path .. " is up to date")
  elseif not arguments.check then
    build.write(changes, path, arguments)
    print("wrote " .. spec.name .. " for " .. target .. " to " .. path)
  else
    local lines = { path .. " is stale:" }
    for i, change in ipairs(changes) do
      lines[i + 1] = ("  %-9s %s"):format(change.state, change.file)
    end
    system.fail(table.concat(lines, "\n"))
  end
end

function commands.generate(arguments)
  local spec = input.spec(arguments)
  local path = arguments.output or ("out/" .. spec.name .. "-" .. build.choose_target(arguments))
  if arguments.check then
    return generate_into(spec, path, arguments)
  end
  lock(path, function()
    generate_into(spec, path, arguments)
  end)
end

function commands.run(arguments)
  local spec = input.spec(arguments)
  local target = build.choose_target(arguments)
  if target == "cuda" and not build.has_nvcc() then
    system.fail("--target cuda needs nvcc: put it on PATH, or set CUDA_HOME")
  elseif target == "cpu" and arguments.path == "fused" then
    system.fail("--path fused needs --target cuda and a Hopper GPU")
  elseif arguments.routing and not spec.experts then
    system.fail("--routing needs a spec with experts; for a config, add --experts")
  end
  build.in_folder(arguments.output, function(path)
    local ranks = tonumber(arguments.ranks or "1") --[[@as integer]]
    local command = system.expect(sharding.check_command(spec, path, ranks))
    for _, option in ipairs({ "tokens", "path", "routing" }) do
      if arguments[option] then
        table.insert(command, "--" .. option)
        table.insert(command, arguments[option])
      end
    end
    build.write(build.changes(spec, target, path, arguments), path, arguments)
    local built, log = system.capture(build.make_command(path, sharding.check_program(spec)))
    if not built then
      local needs = target == "cuda" and "the CUDA toolkit" or "OpenBLAS (libopenblas-dev)"
      if spec.sharding ~= "none" then
        needs = needs .. ", and MPI (libopenmpi-dev)" .. (target == "cuda" and " and NCCL" or "")
      end
      build.fail(log, path, needs)
    elseif not system.run(command) then
      system.fail("The self-check of " .. spec.name .. " failed.")
    end
  end)
end

function commands.tune(arguments)
  tune(input.spec(arguments), arguments)
end

--- JSON with its keys in a fixed order, and numbers that read back exactly.
---@param value any
---@param order? string[] the keys of this object; sorted by default
---@return string
local function to_json(value, order)
  if type(value) ~= "table" then
    return type(value) == "number" and text.number(value) or json.encode(value) --[[@as string]]
  end
  local items = {}
  for i, key in ipairs(order or (value[1] and value) or text.sorted_keys(value)) do
    items[i] = value[1] and to_json(key) or json.encode(key) .. ": " .. to_json(value[key])
  end
  if order then
    return "{\n  " .. table.concat(items, ",\n  ") .. "\n}"
  end
  return (value[1] and "[%s]" or "{%s}"):format(table.concat(items, ", "))
end

function commands.explain(arguments)
  local spec = input.spec(arguments)
  local target = arguments.target or "cuda"
  local stages = tilemlp.stages(spec, target)
  if arguments.stage and arguments.json then
    system.fail("--stage prints text, so it cannot go with --json")
  elseif arguments.stage == "emit" then
    local files = system.expect(tilemlp.generate(spec, target, system.read_sources(arguments.root)))
    io.write(files[spec.name .. "_program.c"])
    return
  elseif arguments.stage then
    io.write(explain.stage(stages, arguments.stage))
    return
  elseif not arguments.json then
    io.write(write_spec(spec), "\n", explain.kernel(spec), "\n", explain.stage(stages, "model"))
    return
  end
  spec.kernel = kernel.choose(spec)
  local document, order = {}, {}
  for _, key in ipairs(schema.keys) do
    document[key.name] = spec[key.name]
    order[#order + 1] = spec[key.name] ~= nil and key.name or nil
  end
  local model = stages.model
  local function equations(operations)
    local lines = {}
    for i, operation in ipairs(operations) do
      lines[i] = equation(model, operation)
    end
    return lines
  end
  document.program = {
    params = model.params,
    buffers = model.buffers,
    forward = equations(model.forward),
    backward = equations(model.backward),
  }
  order[#order + 1] = "program"
  print(to_json(document, order))
end

function commands.import(arguments)
  local spec, notes = input.config(arguments)
  for _, note in ipairs(notes) do
    print("-- " .. note)
  end
  io.write(write_spec(spec))
end

return commands

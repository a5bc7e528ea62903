-- What each command does. A command returns if it worked, and calls system.fail if not.
local explain = require("tilemlp.explain")
local folder = require("tilemlp.cli.folder")
local input = require("tilemlp.cli.input")
local json = require("dkjson")
local kernel = require("tilemlp.kernel")
local schema = require("tilemlp.spec.schema")
local sharding = require("tilemlp.sharding")
local system = require("tilemlp.cli.system")
local text = require("tilemlp.text")
local tilemlp = require("tilemlp")
local write_spec = require("tilemlp.spec.write")

---@class tilemlp.Arguments
---@field root string the installation's folder
---@field spec string
---@field set string[]
---@field output? string
---@field target? "cpu"|"cuda"
---@field check? boolean
---@field force? boolean
---@field json? boolean
---@field tokens? string
---@field ranks? string
---@field path? string

---@type table<string, fun(arguments: tilemlp.Arguments)>
local commands = {}

---@return boolean
local function has_nvcc()
  local test = 'command -v "${NVCC:-nvcc}" || test -x "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc"'
  return (system.capture({ "sh", "-c", test }))
end

--- An existing bundle keeps its target, so that remaking or checking it needs no GPU.
---@param arguments tilemlp.Arguments
---@return "cpu"|"cuda"
local function choose_target(arguments)
  local chosen = arguments.target or (arguments.output and folder.manifest(arguments.output).target)
  if chosen then
    return chosen
  elseif os.getenv("CUDA_VISIBLE_DEVICES") == "" then
    return "cpu"
  end
  local listed, devices = system.capture({ "nvidia-smi", "-L" })
  return listed and devices:find("GPU %d") and has_nvcc() and "cuda" or "cpu"
end

---@param spec tilemlp.Spec
---@param target "cpu"|"cuda"
---@param path string
---@param arguments tilemlp.Arguments
---@return tilemlp.Change[]
local function plan_changes(spec, target, path, arguments)
  local files = system.expect(tilemlp.generate(spec, target, system.read_sources(arguments.root)))
  return folder.changes(path, files, target)
end

--- Writes the bundle, unless that would lose someone's work.
---@param changes tilemlp.Change[]
---@param path string
---@param arguments tilemlp.Arguments
local function write_bundle(changes, path, arguments)
  local refusals = {}
  for _, change in ipairs(changes) do
    local file = path .. "/" .. change.file
    if change.state == "foreign" then
      refusals[#refusals + 1] = file .. ": tilemlp did not write it; move it, or choose another -o"
    elseif change.state == "edited" and not arguments.force then
      -- An edit to the bundle's own spec is not lost when that is the spec being compiled.
      if not system.capture({ "test", file, "-ef", arguments.spec }) then
        refusals[#refusals + 1] = file .. ": edited since it was generated; --force overwrites it"
      end
    end
  end
  if #refusals > 0 then
    system.fail(table.concat(refusals, "\n") .. "\nNothing was written.")
  end
  folder.apply(path, changes)
end

function commands.generate(arguments)
  local spec = input.spec(arguments)
  local target = choose_target(arguments)
  local path = arguments.output or ("out/" .. spec.name .. "-" .. target)
  local changes = plan_changes(spec, target, path, arguments)
  if #changes == 0 then
    print(path .. " is up to date")
  elseif not arguments.check then
    write_bundle(changes, path, arguments)
    print("wrote " .. spec.name .. " for " .. target .. " to " .. path)
  else
    local lines = { path .. " is stale:" }
    for i, change in ipairs(changes) do
      lines[i + 1] = ("  %-9s %s"):format(change.state, change.file)
    end
    system.fail(table.concat(lines, "\n"))
  end
end

function commands.run(arguments)
  local spec = input.spec(arguments)
  local target = choose_target(arguments)
  if target == "cuda" and not has_nvcc() then
    system.fail("--target cuda needs nvcc: put it on PATH, or set CUDA_HOME")
  elseif target == "cpu" and arguments.path == "fused" then
    system.fail("--path fused needs --target cuda and a Hopper GPU")
  end
  local path = arguments.output or system.must({ "mktemp", "-d", "-t", "tilemlp.XXXXXX" })
  system.finally(function()
    local ranks = tonumber(arguments.ranks or "1") --[[@as integer]]
    local command = system.expect(sharding.check_command(spec, path, ranks))
    for _, option in ipairs({ "tokens", "path" }) do
      if arguments[option] then
        table.insert(command, "--" .. option)
        table.insert(command, arguments[option])
      end
    end
    write_bundle(plan_changes(spec, target, path, arguments), path, arguments)
    -- A make that started us must not hand its own variables to the bundle's.
    local built, log = system.capture({
      "env",
      "MAKEFLAGS=",
      "make",
      "-sj2",
      "-C",
      path,
      "BUILD=build",
      sharding.check_program(spec),
    })
    if not built then
      local needs = target == "cuda" and "the CUDA toolkit" or "OpenBLAS (libopenblas-dev)"
      if spec.sharding ~= "none" then
        needs = needs .. ", and MPI (libopenmpi-dev)" .. (target == "cuda" and " and NCCL" or "")
      end
      system.fail(log .. "\nThe bundle did not build. It needs make, a C compiler and " .. needs)
    elseif not system.run(command) then
      system.fail("The self-check of " .. spec.name .. " failed.")
    end
  end, function()
    if not arguments.output then
      system.capture({ "rm", "-rf", "--", path })
    end
  end)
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
  local program = tilemlp.program(spec)
  if not arguments.json then
    io.write(write_spec(spec), "\n", explain.kernel(spec), "\n", explain.program(program))
    return
  end
  spec.kernel = kernel.choose(spec)
  local document, order = {}, {}
  for _, key in ipairs(schema.keys) do
    document[key.name] = spec[key.name]
    order[#order + 1] = spec[key.name] ~= nil and key.name or nil
  end
  document.program = { params = program.params, views = program.views, steps = program.steps }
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

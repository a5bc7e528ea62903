-- The fourth stage: gives each buffer its storage in the workspace, and says which results need
-- each storage. Sizes follow the tiles, so the runtime adds them up when it plans.
local Program = require("tilemlp.model.program")
local needs = require("tilemlp.model.needs")

---@class tilemlp.Storage
---@field buffer tilemlp.Buffer the one that it is named after
---@field needs tilemlp.Needs
---@field recompute_needs tilemlp.Needs these count only if some tokens were not kept

--- Calls `visit` with each launch, and the path that it is confined to, if any.
---@param nodes? tilemlp.Launch[]
---@param visit fun(launch: tilemlp.Launch, path?: string)
---@param path? string
local function each_launch(nodes, visit, path)
  for _, node in ipairs(nodes or {}) do
    if node.kernel then
      visit(node, path)
    end
    each_launch(node.body, visit, node.when == "fused" and "fused" or path)
    each_launch(node.otherwise, visit, node.when == "fused" and "library" or path)
  end
end

--- A map works element by element, so each of its results may overwrite an input of the same shape
--- and format. Nothing else reads those inputs.
---@param program tilemlp.Program
---@param map tilemlp.Operation
---@param homes table<string, string>
local function share_storage(program, map, homes)
  local function shape(name)
    local buffer = program:buffer(name)
    return table.concat({ buffer.rows, buffer.cols, buffer.lifetime or "", buffer.format }, " ")
  end
  for _, output in ipairs(map.outputs) do
    for _, input in ipairs(map.inputs) do
      if homes[input] == input and shape(input) == shape(output) then
        homes[input] = output
        break
      end
    end
  end
end

--- Where each buffer lies in a pass. Its widest map decides, so that every branch agrees.
---@param program tilemlp.Program
---@param pass string
---@return table<string, string>
local function find_homes(program, pass)
  local homes = {}
  for _, buffer in ipairs(program.buffers) do
    homes[buffer.name] = buffer.lifetime and (buffer.within or buffer.name)
  end
  local widest = { inputs = {}, outputs = {} }
  each_launch(program.launches[pass].tile, function(launch)
    local last = launch.arguments[#launch.arguments][1]
    widest = last.kind == "map" and #last.inputs > #widest.inputs and last or widest
  end)
  share_storage(program, widest, homes)
  return homes
end

---@param program tilemlp.Program
---@param pass string
---@param storage_of table<string, tilemlp.Storage>
local function count_readers(program, pass, storage_of)
  local function visit(launch, path)
    local skipped = {}
    for _, name in ipairs(launch.in_registers or {}) do
      skipped[name] = true
    end
    local function count(names, field, wanted)
      for _, name in ipairs(names or {}) do
        local storage = not skipped[name] and storage_of[program.homes[pass][name]]
        if storage then
          storage[field] = needs.union(storage[field], wanted)
        end
      end
    end
    for _, argument in ipairs(launch.arguments) do
      for _, operation in ipairs(argument) do
        local wanted = pass == "forward" and path and needs.of(path .. "_y") or operation.needs
        count(operation.inputs, "needs", wanted)
        count(operation.recompute_inputs, "recompute_needs", wanted)
      end
    end
  end
  each_launch(program.launches[pass].start, visit)
  each_launch(program.launches[pass].tile, visit)
end

---@param fused tilemlp.Program
---@return tilemlp.Program
return function(fused)
  local program, storage_of = fused:copy(), {}
  for _, buffer in ipairs(program.buffers) do
    storage_of[buffer.name] = { buffer = buffer, needs = {}, recompute_needs = {} }
  end
  program.homes, program.storage = {}, {}
  for _, pass in ipairs(Program.PASSES) do
    program.homes[pass] = find_homes(program, pass)
    count_readers(program, pass, storage_of)
  end

  -- What is always there is small, and goes last so as not to disturb the others' alignment.
  for _, always in ipairs({ false, true }) do
    for _, buffer in ipairs(program.buffers) do
      local storage = storage_of[buffer.name]
      local used = always or next(storage.needs) or next(storage.recompute_needs)
      if used and (buffer.always or false) == always then
        table.insert(program.storage, storage)
      end
    end
  end
  return program
end

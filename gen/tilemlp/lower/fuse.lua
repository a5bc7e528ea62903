-- The third stage: groups operations into launches.
--
-- On the fused path the activation runs inside the kernels of the products that feed it. On the
-- library path it is a pass of its own. On both, neighbouring products go to the target together,
-- so that it can fill one's last wave with another.
local Program = require("tilemlp.model.program")
local equation = require("tilemlp.model.equation")
local needs = require("tilemlp.model.needs")
local price = require("tilemlp.lower.work")

-- TILEMLP_MAX_PRODUCTS in runtime/include/tilemlp_layer.h, and TILEMLP_MAX_BATCH in
-- templates/bundle/kernels.h.in.
local MAX_PRODUCTS, MAX_BATCH = 4, 6

---@class tilemlp.Launch a launch, a branch, or a part that runs on kept tokens and then on the rest
---@field kernel? string
---@field arguments? tilemlp.Operation[][] the kernel's, each a list that may be empty
---@field in_registers? string[] buffers that the kernel stores only to keep them
---@field when? tilemlp.Needs|"fused"|"kept"|"first_block"|"new_units"
---@field split? string the part's name
---@field body? tilemlp.Launch[]
---@field otherwise? tilemlp.Launch[]

---@class tilemlp.Launches of one pass
---@field start tilemlp.Launch[] once per call
---@field tile tilemlp.Launch[] for each tile and block

---@class tilemlp.Activation the maps of a pass, and the products that feed them
---@field value tilemlp.Operation
---@field derivative? tilemlp.Operation
---@field project tilemlp.Operation[]
---@field backproject tilemlp.Operation[]
---@field needs tilemlp.Needs

---@param kernel string
---@param ... tilemlp.Operation[]
---@return tilemlp.Launch
local function launch(kernel, ...)
  return { kernel = kernel, arguments = { ... } }
end

---@param when tilemlp.Needs|string
---@param body tilemlp.Launch[]
---@param otherwise? tilemlp.Launch[]
---@return tilemlp.Launch[]
local function branch(when, body, otherwise)
  return { { when = when, body = body, otherwise = otherwise } }
end

---@generic T
---@param ... T[]
---@return T[]
local function concat(...)
  local all = {}
  for _, list in ipairs({ ... }) do
    for _, item in ipairs(list) do
      all[#all + 1] = item
    end
  end
  return all
end

---@param program tilemlp.Program
---@param pass string
---@return tilemlp.Activation
local function find_activation(program, pass)
  local group = { project = {}, backproject = {}, needs = {} }
  local seen = {}
  for _, map in ipairs(program[pass]) do
    if map.kind == "map" then
      group[map.kernel == "activate" and "value" or "derivative"] = map
      group.needs = needs.union(group.needs, map.needs)
      for _, input in ipairs(map.inputs) do
        if not seen[input] then
          seen[input] = true
          local list = program:buffer(input).kept and group.project or group.backproject
          list[#list + 1] = assert(program:writer(pass, input))
        end
      end
    end
  end
  return group
end

--- One kernel gives the derivative and, where that is wanted, the value.
---@param value tilemlp.Operation
---@param derivative tilemlp.Operation
---@return tilemlp.Operation
local function merge_maps(value, derivative)
  local merged, has = Program.clone(derivative), {}
  for _, field in ipairs(merged.fields) do
    has[field[1]] = true
  end
  for _, field in ipairs(value.fields) do
    if not has[field[1]] then
      local optional = { when = value.needs, value = field[2], otherwise = "none" }
      table.insert(merged.fields, { field[1], optional })
    end
  end
  merged.outputs = concat(derivative.outputs, value.outputs)
  return merged
end

---@param program tilemlp.Program
---@param group tilemlp.Activation
---@return tilemlp.Launch
local function fused_activate(program, group)
  local map = Program.clone(group.value)
  local text = equation(program, map) .. ", with those in registers unless they are kept"
  for i, input in ipairs(map.inputs) do
    if program:buffer(input).lifetime then
      map.name, map.text = "fused_activation", text
      map.fields[1][2][i] = { when = "kept", value = input, otherwise = "none" }
    end
  end
  local node = launch("fused_activate", group.project, { map })
  node.in_registers = map.inputs
  return node
end

---@param program tilemlp.Program
---@param group tilemlp.Activation
---@param paths table<string, boolean>
---@return tilemlp.Launch[]
local function activation_launches(program, group, paths)
  local function by_path(fused, library)
    if paths.fused and paths.library then
      return branch("fused", fused, library)
    end
    return paths.fused and fused or library
  end
  local project, backproject = group.project, group.backproject
  local activate = launch("activate", { group.value })
  local value = by_path(
    { fused_activate(program, group) },
    { launch("multiply", project), activate }
  )
  if not group.derivative then
    return value
  end

  local map = { merge_maps(group.value, group.derivative) }
  local fused = branch(
    "kept",
    { launch("fused_activate_grad", {}, backproject, map) },
    { launch("fused_activate_grad", project, backproject, map) }
  )
  local products = branch(
    "kept",
    { launch("multiply", backproject) },
    { launch("multiply", concat(backproject, project)) }
  )
  local derivative = by_path(fused, concat(products, { launch("activate_grad", map) }))
  if needs.key(group.derivative.needs) == needs.key(group.needs) then
    return derivative
  end

  -- Without a library path, nothing is kept for the value's sake alone.
  local value_alone = paths.library and branch("kept", { activate }, value) or value
  return branch(group.derivative.needs, derivative, value_alone)
end

--- Whether a product may join a launch: none of its products may read another's result.
---@param node? tilemlp.Launch
---@param product tilemlp.Operation
---@return boolean
local function can_join(node, product)
  local kernel, most = product.kernel or "multiply", product.batched and MAX_BATCH or MAX_PRODUCTS
  if not node or node.kernel ~= kernel or #node.arguments[1] == most then
    return false
  end
  for _, other in ipairs(node.arguments[1]) do
    for _, input in ipairs(product.inputs) do
      if other.place ~= product.place or input == other.outputs[1] then
        return false
      end
    end
  end
  return true
end

--- Appends a node under its guards, which it shares with the node before where they are the same.
---@param nodes tilemlp.Launch[]
---@param node tilemlp.Launch
---@param guards (tilemlp.Needs|string)[]
local function append_guarded(nodes, node, guards)
  local function key(when)
    return type(when) == "table" and needs.key(when) or when
  end
  for _, guard in ipairs(guards) do
    if #nodes == 0 or key(nodes[#nodes].when) ~= key(guard) then
      nodes[#nodes + 1] = { when = guard, body = {} }
    end
    nodes = nodes[#nodes].body --[[@as tilemlp.Launch[] ]]
  end
  nodes[#nodes + 1] = node
end

---@param program tilemlp.Program
---@param pass string
---@param paths table<string, boolean>
---@return tilemlp.Launches
local function fuse_pass(program, pass, paths)
  local group = find_activation(program, pass)
  local last_map = group.derivative or group.value
  local in_group = { [group.value] = true }
  for _, product in ipairs(concat(group.project, group.backproject)) do
    in_group[product] = true
  end

  local launches = { start = {}, tile = {} }
  local last ---@type tilemlp.Launch?
  local function add(node, place, wanted, when)
    local guards = { when }
    if pass == "backward" then
      guards[#guards + 1] = place == "tile" and "first_block" or nil
      guards[#guards + 1] = wanted
    end
    append_guarded(place == "call" and launches.start or launches.tile, node, guards)
    last = node
  end
  for _, operation in ipairs(program[pass]) do
    if operation == last_map then
      local body = activation_launches(program, group, paths)
      add({ split = operation.kernel, body = body }, "block", group.needs)
      price.activation(program, group)
    elseif (operation.kind == "product" or operation.batched) and not in_group[operation] then
      local joins = can_join(last, operation)
      if not joins then
        add(launch(operation.kernel or "multiply", {}), operation.place)
      end
      table.insert(assert(last).arguments[1], operation)
      price.operation(program, operation, joins)
    elseif not in_group[operation] then
      add(launch(operation.kernel, { operation }), operation.place, operation.needs, operation.when)
      price.operation(program, operation, false)
    end
  end
  return launches
end

---@param lowered tilemlp.Program
---@param target string
---@return tilemlp.Program
return function(lowered, target)
  local program = lowered:copy()
  local fusable = target == "cuda"
    and program.dtype ~= "fp32"
    and program.axes.hidden.length % 8 == 0
  local paths = { fused = fusable or program.fused_only, library = not program.fused_only }
  program.work = { fused = paths.fused and {} or nil, library = paths.library and {} or nil }
  program.launches = {}
  for _, pass in ipairs(Program.PASSES) do
    program.launches[pass] = fuse_pass(program, pass, paths)
  end
  return program
end

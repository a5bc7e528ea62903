-- What the planner is told of each path's launches: their products, and their passes over memory.
-- Casts and column sums are left out, since they cost much the same under every schedule.
local formats = require("tilemlp.model.formats")

---@class tilemlp.Extent
---@field axis string
---@field times integer

---@class tilemlp.Work m x n x k, or a pass over m x n elements
---@field text string
---@field launch integer
---@field needs tilemlp.Needs
---@field m tilemlp.Extent
---@field n tilemlp.Extent
---@field k? tilemlp.Extent
---@field element_bytes integer
---@field rows? "kept"|"recomputed"|"new_units" if not all
---@field overlaps? boolean

local price = {}

---@param list? tilemlp.Work[] nil for a path that the program lacks
---@param work table
---@param changes table its fields that differ; `joins` puts it in the launch before
local function add(list, work, changes)
  if not list then
    return
  end
  local entry = {}
  for _, fields in ipairs({ work, changes }) do
    for key, value in pairs(fields) do
      entry[key] = value
    end
  end
  entry.launch = (#list > 0 and list[#list].launch or 0) + (changes.joins and 0 or 1)
  list[#list + 1] = entry
end

--- Like products side by side. Terms of another depth than the first are too thin to count.
---@param program tilemlp.Program
---@param products tilemlp.Operation[]
---@return table
local function work_of(program, products)
  local first, names = products[1], {}
  local out, left = program:buffer(first.outputs[1]), first.terms[1][1]
  local k = { axis = program:depth(left, out.rows), times = 0 }
  for _, term in ipairs(first.terms) do
    k.times = k.times + (program:depth(term[1], out.rows) == k.axis and 1 or 0)
  end
  for i, product in ipairs(products) do
    names[i] = product.outputs[1]
  end
  return {
    text = table.concat(names, " and "),
    needs = first.needs,
    m = { axis = out.rows, times = 1 },
    n = { axis = out.cols, times = #products },
    k = k,
    element_bytes = formats.bytes(program, program:buffer(left)),
  }
end

-- The planner takes the fused path's traffic to be hidden, and so this much cheaper than a pass.
local EXPOSED = 7

-- A combine runs beside the next fused kernel, which hides some of it.
local BESIDE = 4

--- A pass over a buffer.
---@param program tilemlp.Program
---@param operation tilemlp.Operation
---@param name string
---@param joins boolean
---@param times? number it moves the buffer's bytes; 1 by default
local function price_pass(program, operation, name, joins, times)
  local buffer = program:buffer(name)
  local work = { text = operation.outputs[1], needs = operation.needs, rows = operation.when }
  work.m, work.n = { axis = buffer.rows, times = 1 }, { axis = buffer.cols, times = 1 }
  work.element_bytes = math.ceil((times or 1) * formats.bytes(program, buffer))
  local dearer = operation.kind == "combine" and BESIDE or EXPOSED
  add(program.work.fused, work, { joins = joins, element_bytes = dearer * work.element_bytes })
  add(program.work.library, work, { joins = joins })
end

--- A combine reads a tile's rows, and reads and writes the sum and the carry of each token among
--- them. Under an even routing, a tile with a share p of the rows has 1 - (1 - p)^top_k of the
--- tokens. The planner's lengths are linear, so it gets that curve's tangent at a usual share.
---@param program tilemlp.Program
---@param combine tilemlp.Operation
local function price_combine(program, combine)
  local top_k, p, times = program.routes, 1 / 3, 3
  local per_row = (1 - p) ^ (top_k - 1)
  local of_all = top_k == 1 and 0 or 1 - per_row * (1 - p + top_k * p)
  price_pass(program, combine, combine.inputs[1], false, 1 + times * per_row)
  price_pass(program, combine, combine.outputs[1], true, times * of_all)
end

---@param program tilemlp.Program
---@param operation tilemlp.Operation
---@param joins boolean it is launched with the one before
function price.operation(program, operation, joins)
  if operation.kind == "product" then
    local work = work_of(program, { operation })
    for name, extent in pairs(operation.priced_as or {}) do
      work[name] = extent
    end
    add(program.work.fused, work, { joins = joins })
    add(program.work.library, work, {})
    if operation.priced_as then
      price_pass(program, operation, operation.outputs[1], true, 2) -- the expert that a tile cuts
    end
  elseif operation.kind == "thin" then
    price_pass(program, operation, operation.inputs[1], joins)
  elseif operation.kind == "combine" then
    price_combine(program, operation)
  elseif operation.when then
    price_pass(program, operation, operation.outputs[1], joins)
  end
end

--- Backward is priced as if the derivative were always wanted: it nearly always is.
---@param program tilemlp.Program
---@param group tilemlp.Activation
function price.activation(program, group)
  local fused, library, needs = program.work.fused, program.work.library, group.needs
  local project = work_of(program, group.project)
  local width = 1 + project.n.times * (program.axes[project.n.axis].times or 1)
  local pointwise = { text = "the activation", needs = needs, m = project.m }
  pointwise.element_bytes = project.element_bytes
  if group.derivative then
    local backproject = work_of(program, group.backproject)
    add(fused, backproject, { needs = needs, rows = "kept" })
    add(fused, backproject, { needs = needs, rows = "recomputed" })
    add(fused, project, { rows = "recomputed", joins = true, overlaps = true })
    add(library, backproject, { needs = needs })
    add(library, project, { rows = "recomputed" })
    width = 2 * width
  else
    add(fused, project, {})
    add(library, project, {})
  end
  add(library, pointwise, { n = { axis = "units", times = width } })
end

return price

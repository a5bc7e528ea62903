-- The holes of templates/bundle/program.c.in: a lowered program as C.
local Masks = require("tilemlp.emit.masks")
local Program = require("tilemlp.model.program")
local c = require("tilemlp.emit.c")
local fingerprint = require("tilemlp.emit.fingerprint")
local formats = require("tilemlp.model.formats")
local print_passes = require("tilemlp.emit.passes")
local print_tables = require("tilemlp.emit.tables")
local text = require("tilemlp.text")

-- The template defines each of these only for a program that uses it.
local HELPERS = {
  "scratch",
  "saved_or_scratch",
  "alternate_rows",
  "in_slabs",
  "next_piece",
  "vector",
  "share_of_y",
  "PRODUCTS",
  "LIST",
}

---@param spec tilemlp.Spec
---@return string
local function tile_policy(spec)
  local tile = spec.tile
  if type(tile) == "string" then
    return "{TILEMLP_TILE_AUTO, 0}"
  end
  local kind = next(tile)
  return ("{TILEMLP_TILE_%s, INT64_C(%s)}"):format(kind:upper(), text.number(tile[kind]))
end

---@param spec tilemlp.Spec
---@return string
local function keep_policy(spec)
  local keep = spec.keep
  if type(keep) == "string" then
    return "TILEMLP_KEEP_" .. keep:upper()
  end
  return "INT64_C(" .. text.number(keep) .. ")"
end

--- Whether backward leaves something in the workspace for a tile's later blocks.
---@param program tilemlp.Program
---@return boolean
local function blocks_share_work(program)
  for _, operation in ipairs(program.backward) do
    for _, output in ipairs(operation.outputs) do
      if program:buffer(output).lifetime == "tile" then
        return true
      end
    end
  end
  return false
end

---@param spec tilemlp.Spec
---@param stages tilemlp.Stages
---@param masks tilemlp.Masks
---@return string[]
local function layer_fields(spec, stages, masks)
  local program = stages.allocate
  local lines = {
    (".fingerprint = UINT64_C(0x%s),"):format(fingerprint(spec, stages.model)),
    (".tile = %s,"):format(tile_policy(spec)),
    (".keep = %s,"):format(keep_policy(spec)),
    (".keep_needs = %s,"):format(masks:of(program.keep_needs)),
    (".alignment = %d,"):format(program.alignment),
    (".weights_per_unit = %d,"):format(1 + (program.paired and 2 or program.projections)),
  }
  lines[#lines + 1] = program.routes and (".routes = %d,"):format(program.routes) or nil
  lines[#lines + 1] = program.keep_binds_weights and ".keep_binds_weights = true," or nil
  lines[#lines + 1] = blocks_share_work(program) and ".tiles_outer = true," or nil
  lines[#lines + 1] = program.forward_blocks and ".forward_blocks = true," or nil
  for _, param in ipairs(program.params) do
    local bits = ".weight_bits[%s] = %d,"
    lines[#lines + 1] = param.format
      and bits:format(Masks.result(param.name), formats.BITS[param.format])
  end
  for _, pass in ipairs(Program.PASSES) do
    local start = program.launches[pass].start[1] and ".start = start_" .. pass .. ", " or ""
    lines[#lines + 1] = (".%s = {%s.tile = %s},"):format(pass, start, pass)
  end
  return lines
end

--- The statements that fill in the parameters' shapes, given `units`.
---@param model tilemlp.Program
---@return string[]
local function shape_lines(model)
  local lines = {}
  for i, param in ipairs(model.params) do
    local head = ("config.shapes[%s] = (tilemlp_shape){"):format(Masks.result(param.name))
    lines[i] = head .. table.concat(param.lengths, ", ") .. "};"
  end
  return lines
end

---@param model tilemlp.Program
---@return string[]
local function tie_entries(model)
  local lines = {}
  for i, tie in ipairs(model.ties) do
    local name, owner = Masks.result(tie.name), Masks.result(tie.owner)
    lines[i] = ("{%s, %s, %s},"):format(name, owner, tostring(tie.transposed or false))
  end
  return lines
end

---@param spec tilemlp.Spec
---@param stages tilemlp.Stages
---@param holes tilemlp.Holes
return function(spec, stages, holes)
  local masks = Masks.new(stages.model)
  local tables = print_tables(stages, masks)
  holes.masks, holes.indices, holes.tables = masks.definitions, tables.indices, tables.definitions
  holes.layer = c.append(layer_fields(spec, stages, masks), tables.fields)
  holes.shapes = shape_lines(stages.model)
  holes.tie_entries, holes.has_ties = tie_entries(stages.model), stages.model.ties[1] ~= nil
  holes.checks_options = holes.has_ties or holes.fp8 or holes.nf4 or holes.experts
  holes.checks_args = holes.has_ties or holes.fp8 or holes.has_calls or holes.experts
  holes.has_masks = masks.definitions[1] ~= nil
  local passes = print_passes(stages.allocate, masks)
  holes.passes = passes

  local used = c.identifiers(passes)
  used.scratch = used.scratch or used.saved_or_scratch
  for _, helper in ipairs(HELPERS) do
    holes["uses_" .. helper] = used[helper] or false
  end
end

-- Everything that the compiler knows about the `sharding` key.
local text = require("tilemlp.text")
local values = require("tilemlp.spec.values")

local sharding = {}

sharding.read = values.choice({ "none", "ddp", "fsdp", "tensor" })
sharding.read_gather = values.choice({ "dtype", "fp8", "mxfp8" })

---@param spec tilemlp.Spec
---@param fail fun(key: string, message: string)
function sharding.rule(spec, fail)
  if (spec.gather or "dtype") ~= "dtype" and (spec.sharding or "fsdp") ~= "fsdp" then
    fail("gather", 'only sharding = "fsdp" gathers weights, not "' .. spec.sharding .. '"')
  end
end

local TARGETS = {
  cpu = { communicator = "mpi", extension = "_cpu.c" },
  cuda = { communicator = "nccl", extension = "_cuda.cu" },
}

-- The folders of runtime/ranks/ that each of these files of a bundle joins, in reading order.
local JOINED = {
  ranks = { "transport", "fsdp", "core" },
  tensor = { "tensor" },
  quantize = { "quantize" },
}

--- The sources that stay files of their own, by their names in a bundle.
---@param target { communicator: string, extension: string }
---@return table<string, string>
local function lone_sources(target)
  local sources = {}
  for _, path in ipairs({
    "all_backends.c",
    "core/layer.c",
    "quantize/coders" .. target.extension,
    "transport/device" .. target.extension,
    "transport/" .. target.communicator .. ".c",
  }) do
    sources[path:match("[^/]*$")] = "runtime/ranks/" .. path
  end
  return sources
end

---@param path string
---@return boolean
local function is_lone(path)
  for _, target in pairs(TARGETS) do
    if lone_sources(target)[path:match("[^/]*$")] == path then
      return true
    end
  end
  return false
end

--- Every bundle has all backends, since the first of a program's bundles serves the others too.
---@param contents tilemlp.Contents
local function add_runtime(contents)
  local target, origins = TARGETS[contents.target], contents.origins
  for _, name in ipairs({ "ranks", target.communicator }) do
    local header = "runtime/ranks/tilemlp_" .. name .. ".h"
    origins[header] = header
  end
  for name, origin in pairs(lone_sources(target)) do
    origins["runtime/ranks/" .. name] = origin
  end
  local paths = text.sorted_keys(contents.sources)
  for name, folders in pairs(JOINED) do
    local includes = {}
    for _, folder in ipairs(folders) do
      for _, path in ipairs(paths) do
        if path:find("^runtime/ranks/" .. folder .. "/[^.]*%.c$") and not is_lone(path) then
          table.insert(includes, '#include "' .. path .. '"')
        end
      end
    end
    contents.holes[name .. "_parts"] = includes
    origins["runtime/ranks/" .. name .. ".c"] = "templates/ranks/" .. name .. ".c.in"
  end
end

--- Adds what a sharded spec needs to a bundle, before its templates are rendered.
---@param spec tilemlp.Spec
---@param contents tilemlp.Contents
function sharding.extend(spec, contents)
  local holes, origins, target = contents.holes, contents.origins, TARGETS[contents.target]
  holes.sharded = spec.sharding ~= "none"
  if not holes.sharded then
    return
  end
  add_runtime(contents)
  origins[spec.name .. "_ranks.h"] = "templates/ranks/public.h.in"
  origins[spec.name .. "_ranks_check.c"] = "templates/ranks/check.c.in"
  origins["check/launch.h"] = "templates/ranks/launch.h"
  origins["ranks.mk"] = "templates/ranks/ranks.mk.in"
  origins["ranks.cmake"] = "templates/ranks/ranks.cmake.in"

  holes.sharding, holes.communicator = spec.sharding, target.communicator
  holes.fsdp, holes.tensor = spec.sharding == "fsdp", spec.sharding == "tensor"
  holes.add_call = spec.sharding == "ddp" and "add_whole_mlp" or "add_mlp"
  holes.quantized, holes.gather = spec.gather ~= "dtype", spec.gather
  holes.GATHER = spec.gather:upper()
  if holes.quantized then
    origins["check/rounding.h"] = "templates/ranks/rounding.h"
  end
  local sources, make_lines = {}, {}
  for _, path in ipairs(contents:matching("^runtime/ranks/.*%.cu?$")) do
    if not path:find(target.communicator, 1, true) then
      table.insert(sources, path)
      table.insert(make_lines, "ranks_sources += " .. path)
    end
  end
  holes.ranks_sources, holes.ranks_sources_make = sources, make_lines
end

--- The self-check that `tilemlp run` builds, as a path in the bundle.
---@param spec tilemlp.Spec
---@return string
function sharding.check_program(spec)
  return spec.sharding == "none" and "build/check" or "build/ranks_check"
end

--- The words that start the self-check of the bundle in `folder` on `ranks` processes.
---@param spec tilemlp.Spec
---@param folder string
---@param ranks integer
---@return string[]? command
---@return string? problem
function sharding.check_command(spec, folder, ranks)
  local program = folder .. "/" .. sharding.check_program(spec)
  if spec.sharding == "none" and ranks > 1 then
    return nil, "--ranks needs a sharded spec: add --set sharding=ddp, fsdp or tensor"
  elseif spec.sharding == "none" then
    return { program }
  end
  -- Open MPI refuses root, and more ranks than cores. Unlike flags, variables suit any mpirun.
  return {
    "env",
    "OMPI_ALLOW_RUN_AS_ROOT=1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
    "OMPI_MCA_rmaps_base_oversubscribe=1",
    "OMPI_MCA_hwloc_base_binding_policy=none",
    "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
    "OPENBLAS_NUM_THREADS=1",
    "mpirun",
    "-n",
    ("%d"):format(ranks),
    program,
  }
end

return sharding

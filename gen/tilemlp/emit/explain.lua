-- Each stage of the compiler in words, for `tilemlp explain`.
local Program = require("tilemlp.model.program")
local c = require("tilemlp.emit.c")
local equation = require("tilemlp.model.equation")
local formats = require("tilemlp.model.formats")
local kernel = require("tilemlp.kernel")
local needs = require("tilemlp.model.needs")
local text = require("tilemlp.text")

local explain = {}

local TITLES = { forward = "Forward", backward = "Backward" }
local CONDITIONS = {
  fused = "on the fused path",
  kept = "if the tokens were kept",
  first_block = "in a tile's first block",
  new_units = "if the tile before had other units",
}

---@param code tilemlp.Code
---@return string
function explain.cost(code)
  local plural = code.operations == 1 and "" or "s"
  local special = code.special == 1 and "special function" or "special functions"
  return ("%d operation%s, with %d %s"):format(code.operations, plural, code.special, special)
end

--- The products, of 2 * tokens * hidden * intermediate operations each, in a forward and a
--- backward that recomputes.
---@param model tilemlp.Program
---@return integer
function explain.products(model)
  local count = 0
  for _, pass in ipairs(Program.PASSES) do
    for _, product in ipairs(model[pass]) do
      local out = model:buffer(product.outputs[1])
      for _, term in ipairs(product.kind == "product" and product.terms or {}) do
        local axes = { [out.rows] = 1, [out.cols] = 1, [model:depth(term[1], out.rows)] = 1 }
        local size = axes.pairs and 2 or axes.units or 0
        count = count + (axes.tokens and axes.hidden and size or 0)
      end
    end
  end
  return count
end

---@param set tilemlp.Needs
---@return string
local function results(set)
  return (needs.key(set):gsub("fused_y, (.-)library_y", "%1y"))
end

---@param program tilemlp.Program
---@param buffer tilemlp.Buffer
---@return string
local function buffer_line(program, buffer)
  local shape = ("[%s, %s]"):format(buffer.rows, buffer.cols)
  local held = buffer.lifetime and "per " .. buffer.lifetime or "in registers"
  held = buffer.kept and held .. ", or kept" or held
  return ("  %-25s %-19s %-6s%s"):format(buffer.name, shape, formats.of(program, buffer), held)
end

--- The buffers that are not the caller's, and both passes' operations.
---@param program tilemlp.Program
---@return string[]
local function operation_lines(program)
  local lines = { "Buffers" }
  for _, buffer in ipairs(program.buffers) do
    local used = buffer.always
      or program:writer("forward", buffer.name)
      or program:writer("backward", buffer.name)
    lines[#lines + 1] = used and not buffer.tensor and buffer_line(program, buffer) or nil
  end
  for _, pass in ipairs(Program.PASSES) do
    c.append(lines, { "", TITLES[pass] })
    for _, operation in ipairs(program[pass]) do
      lines[#lines + 1] = ("  per %-7s%s"):format(operation.place, equation(program, operation))
      if pass == "backward" then
        local unless = operation.recomputes and "; unless kept" or ""
        lines[#lines + 1] = ("%15sfor %s%s"):format("", results(operation.needs), unless)
      end
    end
  end
  return lines
end

---@type table<string, fun(program: tilemlp.Program): string[]>
local printers = { precision = operation_lines }

function printers.model(model)
  local lines = { "Parameters" }
  for _, param in ipairs(model.params) do
    local format = param.format and " in " .. param.format or ""
    lines[#lines + 1] = ("  %-18s[%d, %d]%s"):format(param.name, param.rows, param.cols, format)
  end
  for _, tie in ipairs(model.ties) do
    lines[#lines + 1] = ("  %-18stied to %s"):format(tie.name, tie.owner)
  end
  c.append(c.append(lines, { "" }), operation_lines(model))

  local backward = model.epilogue.backward
  c.append(lines, {
    "",
    ("%d products, with nothing kept"):format(explain.products(model)),
    "activation: " .. explain.cost(model.epilogue.forward),
    "activation_grad: " .. explain.cost(backward),
  })
  c.append(lines, backward.statements, "  ")
  for i, name in ipairs({ "value", "gate_grad", "up_grad" }) do
    lines[#lines + 1] = ("  %s = %s;"):format(name, backward.results[i])
  end
  return lines
end

---@param nodes tilemlp.Launch[]
---@return string[]
local function launch_lines(nodes)
  local lines = {}
  for _, node in ipairs(nodes) do
    if node.kernel then
      local names = {}
      for _, argument in ipairs(node.arguments) do
        for _, operation in ipairs(argument) do
          names[#names + 1] = operation.name
        end
      end
      lines[#lines + 1] = node.kernel .. ": " .. table.concat(names, ", ")
    else
      local when = node.when
      local condition = type(when) == "table" and "for " .. results(when) or CONDITIONS[when]
      lines[#lines + 1] = (condition or "on the kept tokens, then on the rest") .. ":"
      c.append(lines, launch_lines(node.body), "  ")
      lines[#lines + 1] = node.otherwise and "otherwise:"
      c.append(lines, launch_lines(node.otherwise or {}), "  ")
    end
  end
  return lines
end

function printers.fuse(program)
  local lines = {}
  for _, pass in ipairs(Program.PASSES) do
    for _, part in ipairs({ { "start", ", once" }, { "tile", ", for each tile and block" } }) do
      local launches = launch_lines(program.launches[pass][part[1]])
      if launches[1] then
        lines[#lines + 1] = lines[1] and ""
        c.append(c.append(lines, { TITLES[pass] .. part[2] }), launches, "  ")
      end
    end
  end
  return lines
end

function printers.allocate(program)
  local lines = { "Workspace" }
  for _, storage in ipairs(program.storage) do
    local buffer, notes = storage.buffer, {}
    notes[1] = buffer.always and "always" or "for " .. results(storage.needs)
    if next(storage.recompute_needs) then
      notes[2] = "unless all is kept, for " .. results(storage.recompute_needs)
    end
    for _, pass in ipairs(Program.PASSES) do
      for _, name in ipairs(text.sorted_keys(program.homes[pass])) do
        local shares = name ~= buffer.name and program.homes[pass][name] == buffer.name
        notes[#notes + 1] = shares and ("also %s in %s"):format(name, pass) or nil
      end
    end
    c.append(lines, { buffer_line(program, buffer), "      " .. table.concat(notes, "; ") })
  end
  return lines
end

---@param stages tilemlp.Stages
---@param stage string
---@return string
function explain.stage(stages, stage)
  return table.concat(printers[stage](stages[stage]), "\n") .. "\n"
end

---@param spec tilemlp.Spec
---@return string
function explain.kernel(spec)
  local lines, chosen = { "Fused kernels" }, kernel.choose(spec)
  for _, name in ipairs(text.sorted_keys(chosen)) do
    local origin = (spec.kernel or {})[name] and "from the spec" or "by default"
    lines[#lines + 1] = ("  %-18s%d, %s"):format("kernel." .. name, chosen[name], origin)
  end
  return table.concat(lines, "\n") .. "\n"
end

return explain

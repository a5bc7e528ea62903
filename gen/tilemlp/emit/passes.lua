-- The last stage, for the passes: prints their launches as straight-line C.
local Program = require("tilemlp.model.program")
local c = require("tilemlp.emit.c")
local operations = require("tilemlp.emit.operations")
local windows = require("tilemlp.emit.windows")

local PARAMETERS = { "const tilemlp_call *call", "const tilemlp_tile *tile" }

local COMMENTS = {
  start_forward = "What forward prepares once, for all of its tiles.",
  forward = "Forward, for one tile of tokens.",
  start_backward = "What backward prepares once, for all of its tiles.",
  backward = "Backward, for one tile of tokens and one block of units.",
  activate = "From x to the activation's value, for tokens that are all kept or all not.",
  activate_grad = "From x and dy to the activation's value and gradients, likewise.",
}

---@class tilemlp.Printer of one pass
---@field program tilemlp.Program
---@field masks tilemlp.Masks
---@field locals tilemlp.Local[]
---@field lines string[] the functions so far
---@field late string[] lines that end the pass
local Printer = {}
Printer.__index = Printer

--- Appends the operations under `nodes` to `list`, each once. A split part has its own.
---@param nodes? tilemlp.Launch[]
---@param list table
---@return table list which is also their set
local function operations_under(nodes, list)
  for _, node in ipairs(nodes or {}) do
    for _, argument in ipairs(node.arguments or {}) do
      for _, operation in ipairs(argument) do
        list[#list + 1] = not list[operation] and operation or nil
        list[operation] = true
      end
    end
    if not node.split then
      operations_under(node.body, list)
      operations_under(node.otherwise, list)
    end
  end
  return list
end

---@param kernel string
---@param arguments string[]
---@param width integer
---@return string[]
local function print_call(kernel, arguments, width)
  table.insert(arguments, 1, "&call->queue")
  return c.list("TILEMLP_LAUNCH(kernels->" .. kernel .. "(", arguments, "));", width)
end

--- A launch of those of `products` whose results are wanted.
---@param products tilemlp.Operation[]
---@param width integer
---@return string[]
function Printer:wanted_products(products, width)
  local list, count = products[1].outputs[1] .. "_launch", products[1].outputs[1] .. "_count"
  local lines = {
    "",
    "/* One launch for those that are wanted. */",
    ("%s %s[%d];"):format(products[1].struct or "tilemlp_product", list, #products),
    ("int %s = 0;"):format(count),
  }
  for _, product in ipairs(products) do
    local guard = "if (" .. operations.condition(product.needs, self.masks) .. ")"
    local add = ("%s[%s++] = %s;"):format(list, count, product.name)
    local fits = #guard + #add < width
    c.append(lines, fits and { guard .. " " .. add } or { guard .. " {", "  " .. add, "}" })
  end
  local head = "if (" .. count .. " > 0) "
  local call = print_call(products[1].kernel or "multiply", { list, count }, width - #head)
  call[1] = head .. call[1]
  return c.append(lines, call)
end

---@param node tilemlp.Launch
---@param guarded boolean whatever it computes is known to be wanted
---@param width integer
---@return string[]
function Printer:launch(node, guarded, width)
  local arguments = {}
  for _, argument in ipairs(node.arguments) do
    local names = {}
    for j, operation in ipairs(argument) do
      names[j] = operation.name
    end
    if names[2] and argument[1].batched then -- a long list, which may be broken anywhere
      names[1], names[#names] =
        "LIST(" .. argument[1].struct .. ", " .. names[1], names[#names] .. ")"
      c.append(arguments, names)
    else
      arguments[#arguments + 1] = names[2] and "PRODUCTS(" .. table.concat(names, ", ") .. ")"
        or (names[1] and "&" .. names[1] or "NULL")
    end
  end
  local multiplies = node.kernel == "multiply" or (node.arguments[1][1] or {}).batched
  arguments[#arguments + 1] = multiplies and ("%d"):format(#node.arguments[1]) or nil
  local lines = (guarded or not multiplies) and print_call(node.kernel, arguments, width)
    or self:wanted_products(node.arguments[1], width)

  -- An fp32 gradient is its own accumulator, and has nothing to round.
  for _, operation in ipairs(self.program.dtype ~= "fp32" and node.arguments[1] or {}) do
    if operations.adds_share(self.program, operation) then
      local close = ("TILEMLP_LAUNCH(tilemlp_close(call, &%s));"):format(operation.outputs[1])
      if operation.kind == "sum" then -- it may run beside the products, if nothing waits for it
        local first = operation.place == "tile" and operations.condition("first_block", self.masks)
        table.insert(self.late, first and ("if (%s) %s"):format(first, close) or close)
      else
        lines[#lines + 1] = close
      end
    end
  end
  return lines
end

--- Declares the operations that `nodes[index]` launches itself or shares with another node or
--- between its branches. So each is declared once, in the innermost block that has all its uses.
---@param nodes tilemlp.Launch[]
---@param index integer
---@param declared table<tilemlp.Operation, true>
---@param width integer
---@return string[]
function Printer:declarations(nodes, index, declared, width)
  local node, lines, elsewhere = nodes[index], {}, {}
  for i = index + 1, #nodes do
    operations_under({ nodes[i] }, elsewhere)
  end
  local body, otherwise = operations_under(node.body, {}), operations_under(node.otherwise, {})
  for _, operation in ipairs(operations_under({ node }, {})) do
    local shared = elsewhere[operation] or (body[operation] and otherwise[operation])
    if not declared[operation] and (node.kernel or shared) then
      declared[operation] = true
      c.append(lines, operations.declare(self.program, operation, self.masks, width))
    end
  end
  return lines
end

---@param node tilemlp.Launch
---@param guarded boolean
---@param declared table<tilemlp.Operation, true>
---@param width integer
---@return string[]
function Printer:branch(node, guarded, declared, width)
  local lines = { "if (" .. operations.condition(node.when, self.masks) .. ") {" }
  c.append(lines, self:block(node.body, guarded, declared, width - 2), "  ")
  local otherwise = self:block(node.otherwise or {}, guarded, declared, width - 2)
  if not otherwise[1] then
    return c.append(lines, { "}" })
  elseif #node.otherwise == 1 and otherwise[1]:find("^if %(") then
    otherwise[1] = "} else " .. otherwise[1]
    return c.append(lines, otherwise)
  end
  return c.append(c.append(c.append(lines, { "} else {" }), otherwise, "  "), { "}" })
end

---@param nodes tilemlp.Launch[]
---@param guarded boolean
---@param declared table<tilemlp.Operation, true>
---@param width integer
---@return string[]
function Printer:block(nodes, guarded, declared, width)
  local lines = {}
  for i, node in ipairs(nodes) do
    local declarations = self:declarations(nodes, i, declared, width)
    lines[#lines + 1] = i > 1 and (declarations[1] or node.when) and "" or nil
    c.append(lines, declarations)
    if node.kernel then
      c.append(lines, self:launch(node, guarded, width))
    elseif node.split then
      self:step(node.split, node.body, true)
      lines[#lines + 1] = "TILEMLP_LAUNCH(tilemlp_split_at_kept(call, tile, " .. node.split .. "));"
    else
      c.append(lines, self:branch(node, guarded, declared, width))
    end
  end
  return lines
end

---@param head string the result's type and the name
---@param body string[]
function Printer:define(head, body)
  local locals = windows.used_by(self.locals, body, c.COLUMNS - 2)
  c.append(self.lines, c.list("static " .. head .. "(", PARAMETERS, ") {", c.COLUMNS))
  locals[#locals + 1] = locals[1] and ""
  c.append(c.append(self.lines, locals, "  "), body, "  ")
  c.append(self.lines, { "}", "" })
end

---@param name string
---@param nodes tilemlp.Launch[]
---@param guarded boolean
function Printer:step(name, nodes, guarded)
  local body = self:block(nodes, guarded, {}, c.COLUMNS - 2)
  c.append(body, self.late)
  self.late = {}
  c.append(self.lines, c.comment(COMMENTS[name], c.COLUMNS))
  self:define("const char *" .. name, c.append(body, { "return NULL;" }))
end

---@param record tilemlp.Record
function Printer:record(record)
  local fields = operations.print_fields({}, record.fields, self.masks)
  local body = c.initialiser("return (" .. record.struct .. ")", fields, ";", c.COLUMNS - 2)
  self:define(record.struct .. " " .. record.name .. "_of", body)
end

---@param program tilemlp.Program
---@param masks tilemlp.Masks
---@return string[]
return function(program, masks)
  local lines = {}
  for _, pass in ipairs(Program.PASSES) do
    local locals, launches = windows.locals(program, pass), program.launches[pass]
    local printer = { program = program, masks = masks, locals = locals, lines = lines, late = {} }
    setmetatable(printer, Printer)
    for _, record in ipairs(pass == "forward" and program.records or {}) do
      printer:record(record)
    end
    if launches.start[1] then
      printer:step("start_" .. pass, launches.start, pass == "forward")
    end
    printer:step(pass, launches.tile, pass == "forward")
  end
  lines[#lines] = nil
  return lines
end

-- A program: a layer's forward and backward as buffers and operations. It is plain data, which the
-- model states and each later stage copies and edits.

---@class tilemlp.Axis either fixed, or as long as the tokens or the units
---@field length? integer
---@field follows? "tokens"|"units"
---@field times? integer entries for each token or unit; 1 by default
---@field per_token? integer it has so many entries for each of the caller's tokens, in any tile

---@class tilemlp.Buffer a row-major matrix
---@field name string
---@field rows string an axis
---@field cols string an axis
---@field tensor? "x"|"y"|"dy"|"dx"|"weights"|"grads"|"routing_grad" where the caller holds it
---@field param? string of a weight or its gradient
---@field packing? "first_half"|"second_half"|"even_rows"|"odd_rows" in a tensor that holds two
---@field result? string the result that it is, or is a part of
---@field lifetime? "call"|"tile"|"block" how much of it the workspace holds at a time
---@field format? "fp32"|"bf16"|"e4m3"|"nf4"|"int32"|"int8" if not the weights' type
---@field kept? boolean forward may save it for backward
---@field slab? integer it is stored in slabs of so many rows, not row by row
---@field within? string it is another view of this buffer
---@field padded? boolean its rows fill whole chunks even where their length is fixed
---@field open_in? string of y: the buffer in which it is summed over blocks
---@field always? boolean it has its place whatever a call computes
---@field stacked? integer so many like it lie one below the other, and it is the first
---@field abreast? integer likewise, side by side
---@field gathered? boolean a kernel picks a tile's rows out of the whole of it
---@field self_summed? boolean a result whose kernels keep its sum open, and not the runtime
---@field is_carry? boolean only a 16-bit gradient that several tiles add to needs it

---@class tilemlp.Optional an operand that some calls go without
---@field when tilemlp.Needs|"kept"
---@field value string
---@field otherwise string

---@alias tilemlp.Operand string|string[]|tilemlp.Optional|tilemlp.Optional[] C, in buffers' names
---@alias tilemlp.Fields { [1]: string, [2]: tilemlp.Operand }[]

---@class tilemlp.Operation
---@field kind "product"|"thin"|"map"|"sum"|"cast"|"scale"|"sort"|"combine"|"dot"
---@field name string
---@field inputs string[] buffers
---@field outputs string[]
---@field place "call"|"tile"|"block" how often it runs
---@field needs tilemlp.Needs it runs if one of these results is wanted
---@field role? string its name in the fingerprint
---@field recomputes? boolean it skips the tokens whose result was kept
---@field recompute_inputs? string[] buffers that it uses only after such an operation
---@field terms? string[][] of a product: pairs of factors. Of a sum: the one buffer.
---@field thin_terms? { [1]: string, [2]: string, mask?: string }[] more of them, only a rank deep
---@field batched? boolean its kernel takes a list, as that of products does
---@field when? "new_units" it runs only then
---@field bias? string added to a product
---@field scale? number on that bias, or on a sum
---@field kernel? string its entry in <name>_kernels.h, unless it is a product
---@field struct? string the C type of that kernel's argument
---@field fields tilemlp.Fields of that argument
---@field text? string what it does, unless its terms say so
---@field priced_as? table<string, any> fields of its tilemlp.Work, where they differ from its own

---@class tilemlp.Record a struct of operands that several operations refer to
---@field name string
---@field struct string
---@field fields tilemlp.Fields

---@class tilemlp.Param a tensor of the caller's
---@field name string
---@field rows integer
---@field cols integer
---@field format? string if not the weights' type
---@field lengths string[] the same as C, for a slice of so many `units`

---@class tilemlp.Program
---@field dtype string
---@field axes table<string, tilemlp.Axis>
---@field buffers tilemlp.Buffer[]
---@field records tilemlp.Record[]
---@field forward tilemlp.Operation[]
---@field backward tilemlp.Operation[]
---@field params tilemlp.Param[]
---@field ties { name: string, owner: string, transposed?: boolean }[]
---@field projections integer how many products feed the activation
---@field paired boolean the one projection yields gate and up side by side
---@field epilogue tilemlp.Epilogue the activation's code
---@field alignment integer of tiles, blocks and kept tokens
---@field routes? integer the loop takes each of the caller's tokens as so many
---@field keep_needs tilemlp.Needs the results for which keeping saves work
---@field keep_binds_weights? boolean what was kept is right only beside the very same weights
---@field fused_only? boolean its arithmetic has no library path
---@field forward_blocks? boolean forward may have more than one block
---@field launches? table<string, tilemlp.Launches> by pass, from lower/fuse.lua
---@field work? { fused?: tilemlp.Work[], library?: tilemlp.Work[] } by path, likewise
---@field storage? tilemlp.Storage[] from lower/allocate.lua
---@field homes? table<string, table<string, string>> by pass: each buffer's storage, likewise
local Program = {}
Program.__index = Program

Program.PASSES = { "forward", "backward" }

---@param spec tilemlp.Spec
---@return tilemlp.Program
function Program.new(spec)
  local axes = {
    one = { length = 1 },
    hidden = { length = spec.hidden },
    tokens = { follows = "tokens" },
    units = { follows = "units" },
    pairs = { follows = "units", times = 2 },
  }
  local program = { dtype = spec.dtype, axes = axes, alignment = 1 }
  for _, list in ipairs({ "buffers", "records", "forward", "backward", "params", "ties" }) do
    program[list] = {}
  end
  return setmetatable(program, Program)
end

--- A deep copy, in which what was shared is still shared.
---@generic T
---@param value T
---@param seen? table
---@return T
function Program.clone(value, seen)
  seen = seen or {}
  if type(value) ~= "table" then
    return value
  elseif not seen[value] then
    seen[value] = setmetatable({}, getmetatable(value))
    for key, item in pairs(value) do
      seen[value][key] = Program.clone(item, seen)
    end
  end
  return seen[value]
end

---@return tilemlp.Program
function Program:copy()
  return Program.clone(self, { [self.epilogue] = self.epilogue })
end

---@param name string
---@return tilemlp.Buffer?
function Program:find(name)
  for _, buffer in ipairs(self.buffers) do
    if buffer.name == name then
      return buffer
    end
  end
end

---@param name string
---@return tilemlp.Buffer
function Program:buffer(name)
  return self:find(name) or error("the program has no buffer " .. name)
end

---@param buffer tilemlp.Buffer
---@return tilemlp.Buffer
function Program:declare(buffer)
  assert(not self:find(buffer.name), buffer.name)
  self.buffers[#self.buffers + 1] = buffer
  return buffer
end

--- Declares a weight of the caller's, and its gradient as `name`_grad.
---@param name string
---@param param string
---@param rows string
---@param cols string
---@param packing? string
function Program:declare_param(name, param, rows, cols, packing)
  local weight = { name = name, rows = rows, cols = cols, param = param, packing = packing }
  local grad = Program.clone(weight)
  weight.tensor = "weights"
  grad.name, grad.tensor, grad.result = name .. "_grad", "grads", param
  self:declare(weight)
  self:declare(grad)
end

---@param name string a buffer
---@param loop "tokens"|"units"
---@return boolean
function Program:spans(name, loop)
  local buffer = self:buffer(name)
  return self.axes[buffer.rows].follows == loop or self.axes[buffer.cols].follows == loop
end

--- The axis of a factor that a product sums over, if its result has the axis `kept`.
---@param name string
---@param kept string
---@return string
function Program:depth(name, kept)
  local buffer = self:buffer(name)
  return buffer.rows == kept and buffer.cols or buffer.rows
end

--- The operation of a pass that writes a buffer.
---@param pass string
---@param name string
---@return tilemlp.Operation?
function Program:writer(pass, name)
  for _, operation in ipairs(self[pass]) do
    for _, output in ipairs(operation.outputs) do
      if output == name then
        return operation
      end
    end
  end
end

--- Appends an operation. Unless it has a place, it runs for each block if it touches any units.
---@param pass string
---@param operation table
---@return tilemlp.Operation
function Program:append(pass, operation)
  operation.fields, operation.needs = operation.fields or {}, operation.needs or {}
  for _, names in ipairs({ operation.inputs, operation.outputs }) do
    for _, name in ipairs(names) do
      operation.place = operation.place or (self:spans(name, "units") and "block" or nil)
    end
  end
  operation.place = operation.place or "tile"
  table.insert(self[pass], operation)
  return operation
end

--- Like `append`, but puts the operation just before another.
---@param pass string
---@param operation table
---@param before tilemlp.Operation
function Program:insert(pass, operation, before)
  local operations, index = self[pass], 1
  while assert(operations[index]) ~= before do
    index = index + 1
  end
  self:append(pass, operation)
  table.insert(operations, index, (table.remove(operations)))
end

--- Removes a buffer that nothing reads, and the operation that writes it.
---@param pass string
---@param name string
function Program:remove(pass, name)
  for list, doomed in pairs({ [pass] = self:writer(pass, name), buffers = self:buffer(name) }) do
    for i = #self[list], 1, -1 do
      if self[list][i] == doomed then
        table.remove(self[list], i)
      end
    end
  end
end

--- out += a * b. As in einsum, the axes say what is transposed and summed, so the factors may come
--- in either order. Terms with the same result share one product, which is all that a tie needs.
---@param pass string
---@param out string
---@param a string
---@param b string
---@return tilemlp.Operation
function Program:add_term(pass, out, a, b)
  local product = self:writer(pass, out)
  if not product then
    local fresh =
      { kind = "product", name = out .. "_product", inputs = { a, b }, outputs = { out } }
    product = self:append(pass, fresh)
    product.inputs, product.terms = {}, {}
  end
  local rows, first = self:buffer(out).rows, self:buffer(a)
  table.insert(product.terms, (first.rows == rows or first.cols == rows) and { a, b } or { b, a })
  table.insert(product.inputs, a)
  table.insert(product.inputs, b)
  return product
end

return Program

-- Guards. A call wants some results: y, dx, or parameters' gradients. An operation runs, and a
-- buffer takes memory, only if a result that needs it is among them.
local text = require("tilemlp.text")

---@alias tilemlp.Needs table<string, true> a set of results

local needs = {}

--- y counts as one result for each path, since the paths' forwards have different buffers.
---@param result string
---@return tilemlp.Needs
function needs.of(result)
  return result == "y" and { fused_y = true, library_y = true } or { [result] = true }
end

---@param a? tilemlp.Needs
---@param b? tilemlp.Needs
---@return tilemlp.Needs
function needs.union(a, b)
  local both = {}
  for _, set in ipairs({ a or {}, b or {} }) do
    for result in pairs(set) do
      both[result] = true
    end
  end
  return both
end

--- Equal for equal sets.
---@param set tilemlp.Needs
---@return string
function needs.key(set)
  return table.concat(text.sorted_keys(set), ", ")
end

--- Gives each operation of a pass its needs, working back from the results.
---@param program tilemlp.Program
---@param pass string
function needs.derive(program, pass)
  local of_buffer = {}
  for _, buffer in ipairs(program.buffers) do
    of_buffer[buffer.name] = buffer.result and needs.of(buffer.result)
  end
  for i = #program[pass], 1, -1 do
    local operation = program[pass][i]
    for _, output in ipairs(operation.outputs) do
      operation.needs = needs.union(operation.needs, of_buffer[output])
    end
    for _, input in ipairs(operation.inputs) do
      of_buffer[input] = needs.union(of_buffer[input], operation.needs)
    end
  end
end

return needs

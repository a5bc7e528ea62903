-- An operation as one line, for `explain` and for the comments in a bundle.
local text = require("tilemlp.text")

--- ^T marks a factor that is read transposed.
---@param program tilemlp.Program
---@param operation tilemlp.Operation
---@return string
return function(program, operation)
  if operation.text then
    return operation.text
  elseif not operation.terms then
    local inputs = table.concat(operation.inputs, ", ")
    return ("%s = %s(%s)"):format(table.concat(operation.outputs, ", "), operation.name, inputs)
  end
  local out, terms = program:buffer(operation.outputs[1]), {}
  local scale = (operation.scale or 1) == 1 and "" or text.number(operation.scale) .. " * "
  for i, term in ipairs(operation.terms) do
    if term[2] then
      local left = term[1] .. (program:buffer(term[1]).rows == out.rows and "" or "^T")
      local right = term[2] .. (program:buffer(term[2]).cols == out.cols and "" or "^T")
      terms[i] = left .. " * " .. right
    else
      terms[i] = scale .. "column sums of " .. term[1]
    end
  end
  for _, term in ipairs(operation.thin_terms or {}) do
    terms[#terms + 1] = (term.mask and "dropout(%s * %s)" or "%s * %s"):format(term[1], term[2])
  end
  terms[#terms + 1] = operation.bias and scale .. operation.bias
  return out.name .. " = " .. table.concat(terms, " + ")
end

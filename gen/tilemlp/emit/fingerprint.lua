-- A hash that is equal for specs that compute the same function. Callers store it, so the text
-- that is hashed must never change: it lists the model's sums, in a form that nothing else reads.
local c = require("tilemlp.emit.c")
local equation = require("tilemlp.model.equation")
local text = require("tilemlp.text")
local write_spec = require("tilemlp.spec.write")

local ROLES = { "project", "output", "backproject", "gradient", "bias_gradient" }

---@param model tilemlp.Program
---@param operation tilemlp.Operation
---@return string[]
local function lines_of(model, operation)
  local terms = {}
  for i, term in ipairs(operation.terms) do
    terms[i] = "{&" .. table.concat(term, ", &") .. "}"
  end
  local lines = {
    "/* " .. equation(model, operation) .. " */",
    "{",
    "    .stage = TILEMLP_STAGE_" .. operation.role:upper() .. ",",
    "    .out = &" .. operation.outputs[1] .. ",",
    "    .terms = {" .. table.concat(terms, ", ") .. "},",
  }
  lines[#lines + 1] = operation.bias and "    .bias = &" .. operation.bias .. ","
  lines[#lines + 1] = operation.scale
    and "    .bias_scale = " .. text.c_float(operation.scale) .. ","
  return c.append(lines, { "}," })
end

--- Leaves out the name and the schedule, which do not change the function.
---@param spec tilemlp.Spec
---@param model tilemlp.Program
---@return string
return function(spec, model)
  local keys = { hidden = 1, intermediate = 1, dtype = 1, gated = 1, layout = 1, weight_order = 1 }
  keys.compute = spec.compute ~= "dtype" and 1 or nil
  keys.experts = 1
  local parts = { write_spec(spec, keys) }
  for _, param in ipairs(model.params) do
    if param.format or param.name:find("_[ab]$") then
      parts[#parts + 1] = ("%s %d %d %s"):format(
        param.name,
        param.rows,
        param.cols,
        param.format or ""
      )
    end
  end
  for _, role in ipairs(ROLES) do
    for _, operations in ipairs({ model.forward, model.backward }) do
      for _, operation in ipairs(operations) do
        c.append(parts, operation.role == role and lines_of(model, operation) or {})
      end
    end
  end
  c.append(parts, model.epilogue.forward.statements)
  parts[#parts + 1] = "return " .. model.epilogue.forward.results[1] .. ";"
  return text.hash(table.concat(parts, "\n"))
end

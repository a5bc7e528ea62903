-- FP8's bounds on the activation's results come from the norm of each unit's weights. An adapter
-- changes what a unit computes, so its part is added to that norm.

---@param operations tilemlp.Operation[]
---@param low string
---@return tilemlp.Operation the first thin product that writes it
local function maker_of(operations, low)
  for _, operation in ipairs(operations) do
    if operation.outputs[1] == low then
      return operation
    end
  end
  error("nothing makes " .. low)
end

---@param program tilemlp.Program
---@param scales tilemlp.Scales
---@param product tilemlp.Operation
---@param low tilemlp.Operation
---@return table
local function norms_of(program, scales, product, low)
  local weight, outer, inner = product.terms[1][2], product.thin_terms[1][2], low.inputs[2]
  local _, norms = scales:along(weight, program:buffer(outer).cols)
  local fields = { { "outer", outer }, { "inner", inner }, { "norms", norms } }
  for _, field in ipairs(low.fields) do
    fields[#fields + 1] = field[1] == "scale" and field or nil
  end
  return {
    kind = "scale",
    name = product.outputs[1] .. "_norms",
    text = ("the norms of %s + scale * %s^T * %s"):format(weight, outer, inner),
    kernel = "adapt_norms",
    struct = "tilemlp_adapted_norms",
    place = "call",
    inputs = { outer, inner },
    outputs = {},
    fields = fields,
    needs = product.needs,
  }
end

--- One operation for each adapted product that feeds the activation or its derivative.
---@param program tilemlp.Program
---@param scales tilemlp.Scales
---@param operations tilemlp.Operation[] a pass, as the model states it
---@return tilemlp.Operation[]
return function(program, scales, operations)
  local list = {}
  for _, product in ipairs(operations) do
    if product.thin_terms and program:spans(product.outputs[1], "units") then
      local low = maker_of(operations, product.thin_terms[1][1])
      list[#list + 1] = norms_of(program, scales, product, low)
    end
  end
  return list
end

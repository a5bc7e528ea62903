-- A program in words, for `tilemlp explain` and for comments in a bundle.
local kernel = require("tilemlp.kernel")
local text = require("tilemlp.text")

local explain = {}

--- A step as an equation; ^T marks a factor that is read transposed.
---@param step tilemlp.Step
---@param program tilemlp.Program
---@return string
function explain.step(step, program)
  local views = {}
  for _, view in ipairs(program.views) do
    views[view.name] = view
  end
  local out, terms = views[step.out], {}
  local scale = (step.bias_scale or 1) == 1 and "" or text.number(step.bias_scale) .. " * "
  for i, term in ipairs(step.terms) do
    if term[2] then
      local left = term[1] .. (views[term[1]].rows == out.rows and "" or "^T")
      terms[i] = left .. " * " .. term[2] .. (views[term[2]].cols == out.cols and "" or "^T")
    else
      terms[i] = scale .. "column sums of " .. term[1]
    end
  end
  terms[#terms + 1] = step.bias and scale .. step.bias
  return step.out .. " = " .. table.concat(terms, " + ")
end

---@param code tilemlp.Code
---@return string
function explain.cost(code)
  local plural = code.operations == 1 and "" or "s"
  local special = code.special == 1 and "special function" or "special functions"
  return ("%d operation%s, with %d %s"):format(code.operations, plural, code.special, special)
end

--- The products, of 2 * tokens * hidden * intermediate operations each, in a forward and a
--- backward that recomputes.
---@param program tilemlp.Program
---@return integer
function explain.products(program)
  local count = 0
  for _, step in ipairs(program.steps) do
    for _, term in ipairs(step.terms) do
      local size = table.concat(term, " "):find("gate_up") and 2 or 1
      count = count + (term[2] and size or 0) * (step.stage == "project" and 2 or 1)
    end
  end
  return count
end

---@param program tilemlp.Program
---@return string
function explain.program(program)
  local lines = { "Parameters" }
  local function add(format, ...)
    lines[#lines + 1] = format:format(...)
  end
  for _, param in ipairs(program.params) do
    add("  %-18s[%d, %d]", param.name, param.rows, param.cols)
  end
  for _, tie in ipairs(program.ties) do
    add("  %-18stied to %s", tie.name, tie.owner)
  end
  add("\nBuffers, per tile")
  for _, view in ipairs(program.views) do
    if view.rows == "tokens" and view.cols ~= "hidden" then
      add("  %-18s[rows, %sintermediate]", view.name, view.cols == "pairs" and "2 * " or "")
    end
  end
  add("\nSteps (%d products; backward projects again unless kept)", explain.products(program))
  for _, step in ipairs(program.steps) do
    local fused = step.epilogue and "  [fuses " .. step.epilogue .. "]" or ""
    add("  %-18s%s%s", step.stage, explain.step(step, program), fused)
  end
  local backward = program.epilogue.backward
  add("\nactivation: %s", explain.cost(program.epilogue.forward))
  add("activation_grad: %s", explain.cost(backward))
  for _, statement in ipairs(backward.statements) do
    add("  %s", statement)
  end
  for i, name in ipairs({ "value", "gate_grad", "up_grad" }) do
    add("  %s = %s;", name, backward.results[i])
  end
  return table.concat(lines, "\n") .. "\n"
end

--- A factor has one FP8 copy for each axis that a product sums it over, as in runtime/copies.c.
---@param program tilemlp.Program
---@return string
function explain.copies(program)
  local views, depths, lines =
    {}, {}, { "FP8 copies (E4M3), one for each axis that is summed over" }
  for _, view in ipairs(program.views) do
    views[view.name], depths[view.name] = view, {}
  end
  for _, step in ipairs(program.steps) do
    local kept = { views[step.out].rows, views[step.out].cols }
    for _, term in ipairs(step.terms) do
      for side, name in ipairs(term[2] and term or {}) do
        local view = views[name]
        depths[name][view.rows == kept[side] and view.cols or view.rows] = true
      end
    end
  end
  for _, view in ipairs(program.views) do
    local axes = table.concat(text.sorted_keys(depths[view.name]), ", ")
    local when = view.source == "weight" and "whole, once per call" or "per tile"
    lines[#lines + 1] = axes ~= "" and ("  %-18s%-18s%s"):format(view.name, axes, when) or nil
  end
  return table.concat(lines, "\n") .. "\n"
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

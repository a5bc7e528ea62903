-- From a spec's formula to the code that its kernels run: simplify, differentiate, print.
local Graph = require("tilemlp.expression.graph")
local derivative = require("tilemlp.expression.derivative")
local print_code = require("tilemlp.expression.print")
local simplify = require("tilemlp.expression.simplify")

---@class tilemlp.Epilogue
---@field forward tilemlp.Code the value
---@field backward tilemlp.Code the value, and the gradients of gate and of up
---@field roots tilemlp.Node[] those three, before they are printed

---@param formula tilemlp.Node as written
---@param scale number on the result
---@param tied boolean the gate is the up projection itself
---@return tilemlp.Epilogue
return function(formula, scale, tied)
  local graph = Graph.new()
  local gate, up, grad = graph:input("gate"), graph:input("up"), graph:input("grad")
  local value =
    graph:scale(scale, simplify(graph, formula, { gate = tied and up or gate, up = up }))
  graph:pay(value)
  local gate_grad = graph:mul(grad, derivative(graph, value, gate))
  local up_grad = graph:mul(grad, derivative(graph, value, up))
  local roots = { value, gate_grad, up_grad }
  return {
    forward = print_code({ value }, "float"),
    backward = print_code(roots, "float"),
    roots = roots,
  }
end

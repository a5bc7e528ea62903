-- Symbolic derivatives of a simplified graph, in terms of the values that it already computes.
--
-- At a kink they are PyTorch's: relu has slope 0 at 0; min or max with a constant is clamp, which
-- has slope 1 at its bound; min or max of two formulas gives each half where they tie.

--- Each rule gets the node and `d`, which differentiates an operand.
---@type table<string, fun(g: tilemlp.Graph, node: tilemlp.Node, d: function): tilemlp.Node>
local rules = {}

function rules.add(g, node, d)
  return g:add(d(node[1]), d(node[2]))
end

function rules.mul(g, node, d)
  local a, b = node[1], node[2]
  if a == b then
    -- relu(x) is already zero wherever its mask would be.
    return g:scale(2, g:mul(a, d(a.op == "relu" and a[1] or a)))
  end
  return g:add(g:mul(b, d(a)), g:mul(a, d(b)))
end

function rules.exp(g, node, d)
  return g:mul(node, d(node[1]))
end

function rules.log(g, node, d)
  return g:mul(g:recip(node[1]), d(node[1]))
end

function rules.recip(g, node, d)
  return g:scale(-1, g:mul(node, g:mul(node, d(node[1]))))
end

function rules.tanh(g, node, d)
  return g:mul(g:sub(g:constant(1), g:mul(node, node)), d(node[1]))
end

function rules.sigmoid(g, node, d)
  return g:mul(g:mul(node, g:sub(g:constant(1), node)), d(node[1]))
end

function rules.erf(g, node, d)
  local bell = g:apply("exp", g:scale(-1, g:mul(node[1], node[1])))
  return g:scale(2 / math.sqrt(math.pi), g:mul(bell, d(node[1])))
end

function rules.relu(g, node, d)
  local zero = g:constant(0)
  return g:select(g:node("le", node[1], zero), zero, d(node[1]))
end

function rules.min(g, node, d)
  local a, b = node[1], node[2]
  if node.op == "min" and a.op == "max" and b.value and a[2].value and a[2].value < b.value then
    -- One comparison serves both of a clamp's bounds.
    return g:select(g:node("eq", node, a[1]), d(a[1]), g:constant(0))
  end
  local picked = g:select(g:node(node.op == "min" and "le" or "ge", a, b), d(a), d(b))
  return b.value and picked or g:select(g:node("eq", a, b), g:scale(0.5, g:add(d(a), d(b))), picked)
end

rules.max = rules.min

---@param graph tilemlp.Graph
---@param root tilemlp.Node
---@param input tilemlp.Node
---@return tilemlp.Node
return function(graph, root, input)
  local known = { [input] = graph:constant(1) }
  local function d(node)
    known[node] = known[node] or (node[1] and rules[node.op](graph, node, d) or graph:constant(0))
    return known[node]
  end
  return d(root)
end

-- Symbolic derivatives of a simplified graph, in terms of the values that it already computes.
--
-- At a kink they are PyTorch's: relu has slope 0 at 0; min or max with a constant is clamp, which
-- has slope 1 at its bound; min or max of two formulas gives each half where they tie.
local find_unbounded = require("tilemlp.expression.ranges")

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

function rules.softplus(g, node, d)
  return g:mul(g:apply("sigmoid", node[1]), d(node[1]))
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

-- The operations whose own slope may be infinite.
local STEEP = { exp = true, log = true, recip = true, mul = true }

--- The chain rule from the input outwards, which gives the shortest code.
---@param g tilemlp.Graph
---@param root tilemlp.Node
---@param input tilemlp.Node
---@return tilemlp.Node
local function from_input(g, root, input)
  local known = { [input] = g:constant(1) }
  local function d(node)
    known[node] = known[node] or (node[1] and rules[node.op](g, node, d) or g:constant(0))
    return known[node]
  end
  return d(root)
end

--- `value`, or zero where `guard` is zero, even if `value` is NaN there.
---@param g tilemlp.Graph
---@param guard tilemlp.Node
---@param value tilemlp.Node
---@return tilemlp.Node
local function unless_zero(g, guard, value)
  return (guard.value or value.value) and value or g:node("unless_zero", guard, value)
end

--- Like a rule, for operands that may be extreme. It takes two steps at once where the first alone
--- would divide by a value so small that its reciprocal overflows.
---@param g tilemlp.Graph
---@param node tilemlp.Node
---@param d function
---@return tilemlp.Node
local function careful_rule(g, node, d)
  local inner = node[1]
  if node.op == "log" and inner.op == "sigmoid" then
    return g:mul(g:sub(g:constant(1), inner), d(inner[1]))
  elseif node.op == "tanh" then
    -- A target's tanh may level off one rounding short of 1, which a steep operand would magnify.
    return g:select(g:node("ge", inner, g:constant(9)), g:constant(0), rules.tanh(g, node, d))
  elseif node.op == "exp" and inner.op == "mul" and inner[1].value and inner[2].op == "log" then
    -- A power. Below 1 its slope is infinite at zero, which is taken as a kink of slope 0.
    local power, log = assert(inner[1].value), inner[2]
    local slope = g:scale(power, g:apply("exp", g:scale(power - 1, log)))
    return g:mul(power < 1 and unless_zero(g, log[1], slope) or slope, d(log[1]))
  end
  return rules[node.op](g, node, d)
end

--- The nodes that a rule differentiates: the operands of `node`, or operands of theirs.
---@param g tilemlp.Graph
---@param node tilemlp.Node
---@return tilemlp.Node[]
local function sources_of(g, node)
  local sources, seen = {}, {}
  careful_rule(g, node, function(source)
    if not (seen[source] or source.value) then
      seen[source], sources[#sources + 1] = true, source
    end
    return g:constant(0)
  end)
  return sources
end

--- The chain rule from the root inwards, for a formula that may pass through an infinity on its
--- way to a finite value, as tanh(exp(x)) does. The root's slope by a node, its `weight`, is then
--- zero, and so must be all that it passes on, though 0 times infinity is NaN.
---@param g tilemlp.Graph
---@param root tilemlp.Node
---@param input tilemlp.Node
---@param unbounded table<tilemlp.Node, true>
---@return tilemlp.Node
local function from_root(g, root, input, unbounded)
  local zero, users, weights = g:constant(0), {}, { [root] = g:constant(1) }
  local function find_users(node)
    for _, source in ipairs(node[1] and sources_of(g, node) or {}) do
      if not users[source] then
        users[source] = {}
        find_users(source)
      end
      table.insert(users[source], node)
    end
  end
  find_users(root)

  local function weight_of(node)
    if not weights[node] then
      local sum = zero
      for _, user in ipairs(users[node] or {}) do
        local weight = weight_of(user)
        local term = careful_rule(g, user, function(source)
          return source == node and weight or zero
        end)
        local steep = STEEP[user.op] and not user[1].value and unbounded[user]
        sum = g:add(sum, steep and unless_zero(g, weight, term) or term)
      end
      weights[node] = sum
    end
    return weights[node]
  end
  return weight_of(input)
end

---@param graph tilemlp.Graph
---@param root tilemlp.Node
---@param input tilemlp.Node
---@return tilemlp.Node
return function(graph, root, input)
  local unbounded = find_unbounded(root)
  if next(unbounded) then
    return from_root(graph, root, input, unbounded)
  end
  return from_input(graph, root, input)
end

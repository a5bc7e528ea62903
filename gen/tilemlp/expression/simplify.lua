-- Rebuilds a formula as written from the few operations that a target provides.

-- Larger whole powers go through exp and log, like fractions.
local MAX_WHOLE_POWER = 64

---@type table<string, fun(graph: tilemlp.Graph, ...: tilemlp.Node): tilemlp.Node>
local rules = {}

for _, op in ipairs({ "add", "sub", "mul" }) do
  rules[op] = function(graph, a, b)
    return graph[op](graph, a, b)
  end
end

function rules.neg(graph, a)
  return graph:scale(-1, a)
end

function rules.div(graph, a, b)
  return graph:mul(a, graph:recip(b))
end

function rules.abs(graph, a)
  return graph:apply("max", a, graph:scale(-1, a))
end

function rules.clamp(graph, a, low, high)
  return graph:apply("min", graph:apply("max", a, low), high)
end

function rules.sqrt(graph, a)
  return rules.pow(graph, a, graph:constant(0.5))
end

function rules.tanh(graph, a)
  if a.op ~= "softplus" then
    return graph:apply("tanh", a)
  end
  -- As in mish. With s = sigmoid(z) and q = 1 - s, tanh(softplus(z)) = s (1 + q) / (1 + q^2).
  local one, s = graph:constant(1), graph:apply("sigmoid", a[1])
  local q = graph:sub(one, s)
  return rules.div(graph, graph:mul(s, graph:add(q, one)), graph:add(graph:mul(q, q), one))
end

function rules.pow(graph, base, exponent)
  local n = exponent.value
  if not n or n ~= math.floor(n) or math.abs(n) > MAX_WHOLE_POWER then
    return graph:apply("exp", graph:mul(exponent, graph:apply("log", base)))
  elseif n < 0 then
    return rules.pow(graph, graph:recip(base), graph:constant(-n))
  elseif n == 0 then
    return graph:constant(1)
  end
  local root = rules.pow(graph, base, graph:constant(math.floor(n / 2)))
  local square = graph:mul(root, root)
  return n % 2 == 1 and graph:mul(square, base) or square
end

---@param graph tilemlp.Graph
---@param formula tilemlp.Node
---@param inputs table<string, tilemlp.Node> what each of the formula's inputs stands for
---@return tilemlp.Node
return function(graph, formula, inputs)
  local done = {}
  local function visit(node)
    if done[node] then
      return done[node]
    end
    local result
    if node.op == "constant" then
      result = graph:constant(node.value)
    elseif node.op == "input" then
      result = inputs[node.name]
    elseif node.body then
      result = visit(node.body)
      result.name = result.name or node.op
    else
      local a, b, c = visit(node[1]), node[2] and visit(node[2]), node[3] and visit(node[3])
      result = rules[node.op] and rules[node.op](graph, a, b, c) or graph:apply(node.op, a, b)
    end
    done[node] = result
    return result
  end
  return visit(formula)
end

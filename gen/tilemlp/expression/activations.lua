-- The built-in activations, as the textbook has them. They take the same road as a user's
-- formula: `f` holds the functions that a spec sees.
local activations = {}

function activations.silu(f, x)
  return x * f.sigmoid(x)
end

function activations.gelu(f, x)
  return 0.5 * x * (1 + f.erf(math.sqrt(0.5) * x))
end

function activations.gelu_tanh(f, x)
  return 0.5 * x * (1 + f.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))
end

function activations.quick_gelu(f, x)
  return x * f.sigmoid(1.702 * x)
end

function activations.relu(f, x)
  return f.relu(x)
end

function activations.relu2(f, x)
  local positive = f.relu(x)
  return positive * positive
end

function activations.softplus(f, x)
  return f.softplus(x)
end

function activations.mish(f, x)
  return x * f.tanh(f.softplus(x))
end

---@type table<string, fun(f: table<string, function>, x: any): any>
return activations

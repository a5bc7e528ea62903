-- The keys of a spec. Checking, printing, `explain` and `--set` all follow this table.
--
-- A spec is a stored format. Keys and values may be added, but within one `format` none is removed
-- and no default or meaning changes.
local activations = require("tilemlp.expression.activations")
local adapter = require("tilemlp.spec.adapter")
local compute = require("tilemlp.spec.compute")
local experts = require("tilemlp.spec.experts")
local kernel = require("tilemlp.kernel")
local sharding = require("tilemlp.sharding")
local text = require("tilemlp.text")
local trace = require("tilemlp.expression.trace")
local values = require("tilemlp.spec.values")

---@class tilemlp.Spec
---@field format integer
---@field name string
---@field hidden integer
---@field intermediate integer
---@field activation string a built-in's name, or "custom"
---@field gated boolean
---@field bias boolean
---@field dtype "bf16"|"fp16"|"fp32"
---@field layout "separate"|"stacked"|"interleaved"
---@field weight_order "out_in"|"in_out"
---@field ties { gate?: "up", down?: "up" }
---@field output_scale number
---@field experts? { count: integer, top_k: integer }
---@field tile "auto"|{ budget?: integer, rows?: integer, count?: integer }
---@field keep "none"|"all"|integer
---@field kernel? { band?: integer, width?: integer } as written; see kernel.choose
---@field sharding string
---@field compute "dtype"|"fp8"
---@field gather "dtype"|"fp8"|"mxfp8"
---@field adapter? tilemlp.Adapter
---@field weights "dtype"|"nf4"
---@field formula tilemlp.Node the whole activation as written; derived, not a key

---@class tilemlp.Key
---@field name string
---@field read tilemlp.Reader for any value but a table of `fields`
---@field default? any
---@field required? string what to write when it is missing
---@field fields? tilemlp.Key[] the keys of its table
---@field exclusive? boolean its table holds exactly one of them
---@field show? fun(value: any): any the value as a person would write it
---@field mistaken? string[] what other tools call it
---@field hint? string follows the message about an unknown field of its table

local schema = { FORMAT = 1 }

local MAX_NAME, MAX_WIDTH, MAX_TOKENS = 40, 2 ^ 20, 2 ^ 40

-- A bundle's folder is on the include path, so <name>.h must not hide a header that builds need.
local HEADERS = [[
  alloca assert builtin_types cblas complex ctype cublas cublasLt cublas_api cublas_v2 cuda
  cudaTypedefs cuda_bf16 cuda_fp16 cuda_runtime cuda_runtime_api dlfcn endian errno fcntl features
  fenv float inttypes limits locale malloc math memory mpi nccl omp pthread sched semaphore setjmp
  signal stdalign stdarg stdatomic stdbool stddef stdint stdio stdlib string strings threads time
  unistd wchar wctype
]]

---@param name string of letters, digits and underscores
---@return boolean
local function is_header(name)
  return HEADERS:find("%s" .. name .. "%s") ~= nil
end

---@type tilemlp.Reader
local function read_name(value)
  if type(value) ~= "string" or #value > MAX_NAME or not value:find("^[A-Za-z][A-Za-z0-9_]*$") then
    local near = type(value) == "string" and #value <= MAX_NAME and schema.to_name(value) or nil
    local what = "a letter and then letters, digits or _, at most " .. MAX_NAME .. " in all"
    return values.expected(what, value, text.suggest(near))
  elseif (value:lower() .. "_"):find("^tilemlp_") then
    return nil, text.describe(value) .. " would clash with the runtime's own names"
  elseif is_header(value) then
    return nil, value .. ".h would hide a system header" .. text.suggest(value .. "_mlp")
  end
  return value
end

--- The valid name that is nearest to any text.
---@param words string
---@return string
function schema.to_name(words)
  local name = words:sub(1, 2 * MAX_NAME):lower():gsub("[^a-z0-9]+", "_"):gsub("^_", "")
  if not name:find("^%a") or name:find("^tilemlp") or is_header(name) then
    name = "mlp_" .. name
  end
  return (name:sub(1, MAX_NAME):gsub("_$", ""))
end

---@type tilemlp.Reader
local function read_format(value)
  if type(value) == "number" and value > schema.FORMAT and value % 1 == 0 then
    return nil, "format " .. text.number(value) .. " needs a newer tilemlp"
  elseif value ~= schema.FORMAT then
    return values.expected(text.number(schema.FORMAT), value)
  end
  return schema.FORMAT
end

--- Spellings that also say that the layer is gated.
schema.GATED_ACTIVATIONS = { swiglu = "silu", reglu = "relu", gatedsilu = "silu" }

local activation_aliases = {
  swish = "silu",
  gelu_erf = "gelu",
  gelu_exact = "gelu",
  gelu_python = "gelu",
  gelu_accurate = "gelu_tanh",
  gelu_approx = "gelu_tanh",
  gelu_fast = "gelu_tanh",
  gelu_new = "gelu_tanh",
  gelu_python_tanh = "gelu_tanh",
  gelu_pytorch_tanh = "gelu_tanh",
  ["relu^2"] = "relu2",
  relu_squared = "relu2",
  squared_relu = "relu2",
}
for alias, name in pairs(schema.GATED_ACTIVATIONS) do
  activation_aliases[alias] = name
end
local read_builtin =
  values.choice(text.sorted_keys(activations), activation_aliases, ", or a function")

-- Other functions, not misspellings: the nearest built-in's name would be wrong advice.
local NOT_BUILT_IN = {
  elu = "relu(x) + exp(min(x, 0)) - 1",
  hardswish = "x * clamp(x + 3, 0, 6) / 6",
  leakyrelu = "0.99 * relu(x) + 0.01 * x",
  relu6 = "clamp(x, 0, 6)",
  selu = "1.05070099 * (relu(x) + 1.67326324 * (exp(min(x, 0)) - 1))",
  sigmoid = "sigmoid(x)",
  tanh = "tanh(x)",
}

---@type tilemlp.Reader
function schema.read_activation(value)
  if type(value) == "function" then
    for name in pairs(activations) do
      if value == trace.functions[name] then
        return name
      end
    end
    return value
  elseif values.fold(value) == "geglu" or values.fold(value) == "gatedgelu" then
    local advice = ' is ambiguous: write "gelu" (exact) or "gelu_tanh" (as in Gemma and T5)'
    return nil, text.describe(value) .. advice
  elseif NOT_BUILT_IN[values.fold(value)] then
    local advice = "%s is not built in; set activation = function(x) return %s end"
    return nil, advice:format(text.describe(value), NOT_BUILT_IN[values.fold(value)])
  end
  return read_builtin(value)
end

schema.read_width = values.count(MAX_WIDTH)

schema.read_dtype = values.choice({ "bf16", "fp16", "fp32" }, {
  bfloat16 = "bf16",
  ["torch.bfloat16"] = "bf16",
  f16 = "fp16",
  float16 = "fp16",
  half = "fp16",
  ["torch.float16"] = "fp16",
  f32 = "fp32",
  float = "fp32",
  float32 = "fp32",
  ["torch.float32"] = "fp32",
})

---@type tilemlp.Reader
local function read_scale(value)
  if type(value) ~= "number" or value == 0 or not text.fits_float(value) then
    return values.expected("a number other than 0 that fits in fp32", value)
  end
  return value + 0.0
end

---@type tilemlp.Reader
local function read_keep(value)
  local word = values.fold(value)
  if word == "none" or word == "all" then
    return word
  elseif value == 0 then
    return "none"
  end
  local bytes, problem = values.bytes(value, ', or "none" or "all"')
  return bytes, problem and problem .. text.suggest(text.nearest(value, { "none", "all" }))
end

---@type tilemlp.Reader
local function read_ties(value)
  if values.fold(value) == "none" then
    return {}
  end
  return values.expected('a table such as { gate = "up" } or { down = "up" }', value)
end

---@type tilemlp.Key[]
schema.keys = {
  { name = "format", read = read_format, default = 1, mistaken = { "version" } },
  { name = "name", read = read_name, required = 'a prefix for files and symbols, like "my_mlp"' },
  {
    name = "hidden",
    read = schema.read_width,
    required = "the width of the layer's input and output",
    mistaken = { "hidden_size", "hidden_dim", "d_model", "dim", "n_embd" },
  },
  {
    name = "intermediate",
    read = schema.read_width,
    required = "the width of the activation",
    mistaken = { "intermediate_size", "d_ff", "ffn_dim", "ffn_hidden_size", "n_inner" },
  },
  {
    name = "activation",
    read = schema.read_activation,
    required = 'a name such as "silu", or a function',
    mistaken = { "act", "hidden_act", "hidden_activation", "activation_function" },
  },
  { name = "gated", read = values.boolean, default = true, mistaken = { "glu" } },
  { name = "bias", read = values.boolean, default = false, mistaken = { "mlp_bias", "use_bias" } },
  {
    name = "dtype",
    read = schema.read_dtype,
    default = "bf16",
    mistaken = { "torch_dtype", "precision" },
  },
  {
    name = "layout",
    read = values.choice({ "separate", "stacked", "interleaved" }),
    default = "separate",
  },
  { name = "weight_order", read = values.choice({ "out_in", "in_out" }), default = "out_in" },
  {
    name = "ties",
    read = read_ties,
    default = "none",
    fields = {
      { name = "gate", read = values.choice({ "up" }) },
      { name = "down", read = values.choice({ "up" }) },
    },
  },
  { name = "output_scale", read = read_scale, default = 1, mistaken = { "scale" } },
  { name = "experts", read = experts.read, fields = experts.fields, mistaken = { "num_experts" } },
  {
    name = "tile",
    read = values.choice({ "auto" }, nil, ", { budget = SIZE }, { rows = N } or { count = N }"),
    default = "auto",
    exclusive = true,
    fields = {
      { name = "budget", read = values.bytes, show = values.show_bytes },
      { name = "rows", read = values.count(MAX_TOKENS) },
      { name = "count", read = values.count(MAX_TOKENS) },
    },
  },
  {
    name = "keep",
    read = read_keep,
    default = "none",
    show = function(keep)
      return type(keep) == "number" and values.show_bytes(math.floor(keep)) or keep
    end,
  },
  {
    name = "kernel",
    read = kernel.read,
    fields = {
      { name = "band", read = kernel.read_band },
      { name = "width", read = kernel.read_width },
    },
  },
  { name = "sharding", read = sharding.read, default = "none" },
  { name = "compute", read = compute.read, default = "dtype" },
  { name = "gather", read = sharding.read_gather, default = "dtype" },
  {
    name = "adapter",
    read = adapter.read,
    mistaken = { "lora", "adapters" },
    hint = "The scale (alpha / rank) and the dropout are arguments of a call.",
    fields = {
      {
        name = "rank",
        read = adapter.read_rank,
        required = "a whole number from 1 to 256",
        fields = adapter.rank_fields,
        mistaken = { "r" },
      },
      { name = "on", read = adapter.read_on, mistaken = { "target_modules" } },
      { name = "dtype", read = schema.read_dtype },
    },
  },
  { name = "weights", read = adapter.read_weights, default = "dtype" },
}

--- Rules between keys. Each reports through `fail(key, message)`, and must allow for a key that
--- is nil because it was wrong in itself.
---@type fun(spec: tilemlp.Spec, fail: fun(key: string, message: string))[]
schema.rules = {
  function(spec, fail)
    local packed, ties = spec.layout ~= nil and spec.layout ~= "separate", spec.ties or {}
    if packed and spec.gated == false then
      fail("layout", '"' .. spec.layout .. '" packs gate with up, but gated is false')
    end
    if ties.gate and spec.gated == false then
      fail("ties.gate", "there is no gate to tie, because gated is false")
    end
    if packed and next(ties) then
      fail("ties", 'a tie needs layout = "separate", not "' .. spec.layout .. '"')
    end
  end,
  adapter.rule,
  compute.rule,
  experts.rule,
  sharding.rule,
}

return schema

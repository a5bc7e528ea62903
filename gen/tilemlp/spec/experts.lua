-- Everything that the spec knows about the `experts` key.
local values = require("tilemlp.spec.values")

local experts = {}

experts.read_count = values.count(1024)
experts.read_top_k = values.count(32)

---@type tilemlp.Reader
function experts.read(value)
  if value == false or values.fold(value) == "none" then
    return nil
  end
  return values.expected("a table such as { count = 128, top_k = 8 }", value)
end

---@type tilemlp.Key[]
experts.fields = {
  {
    name = "count",
    read = experts.read_count,
    required = "how many experts there are",
    mistaken = { "num_experts", "num_local_experts", "n_routed_experts", "n" },
  },
  {
    name = "top_k",
    read = experts.read_top_k,
    required = "how many experts each token goes to",
    mistaken = { "num_experts_per_tok", "k", "active" },
  },
}

--- `top_k` may exceed `count`: under expert parallelism a rank holds only some of the experts.
---@param spec tilemlp.Spec
---@param fail fun(key: string, message: string)
function experts.rule(spec, fail)
  local function refuse(wrong, key, reason)
    if spec.experts and wrong then
      fail(key, "cannot be combined with experts: " .. reason)
    end
  end
  refuse(spec.compute == "fp8", "compute", "FP8's scales are not kept for each expert")
  refuse(spec.adapter, "adapter", "an adapter has no axis of experts")
  refuse(spec.weights == "nf4", "weights", "4-bit weights have no axis of experts")
  refuse(spec.sharding == "tensor", "sharding", 'the routing is not gathered; use "ddp" or "fsdp"')
  refuse((spec.ties or {}).down, "ties.down", "a gradient gathers either x or dy, not both")
end

return experts

-- All experts of gpt-oss-20b: a clamped SwiGLU, with gate and up in alternate columns.
return {
  name = "gpt_oss_20b_experts",
  hidden = 2880,
  intermediate = 2880,
  activation = function(gate, up)
    local g, u = min(gate, 7), clamp(up, -7, 7)
    return (u + 1) * quick_gelu(g)
  end,
  bias = true,
  layout = "interleaved",
  weight_order = "in_out",
  experts = { count = 32, top_k = 4 },
}

-- gpt-oss's form: pairs of gate and up side by side, biases, and a formula of its own.
return {
  name = "experts_clamped_bf16",
  hidden = 72,
  intermediate = 264,
  activation = function(gate, up)
    return (clamp(up, -3, 3) + 1) * quick_gelu(min(gate, 3))
  end,
  bias = true,
  layout = "interleaved",
  weight_order = "in_out",
  output_scale = 0.5,
  experts = { count = 4, top_k = 3 },
}

-- gpt-oss's layer in FP8, whose one projection yields pairs.
return {
  name = "clamped_fp8",
  hidden = 272,
  intermediate = 336,
  dtype = "bf16",
  activation = function(gate, up)
    local g, u = min(gate, 3), clamp(up, -3, 3)
    return (u + 1) * g * sigmoid(1.702 * g)
  end,
  bias = true,
  layout = "interleaved",
  weight_order = "in_out",
  compute = "fp8",
}

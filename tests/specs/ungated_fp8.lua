-- GPT-2's layer in FP8.
return {
  name = "ungated_fp8",
  hidden = 144,
  intermediate = 400,
  dtype = "bf16",
  activation = "gelu_tanh",
  gated = false,
  bias = true,
  weight_order = "in_out",
  compute = "fp8",
}

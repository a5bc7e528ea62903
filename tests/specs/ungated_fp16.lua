-- GPT-2's layer.
return {
  name = "ungated_fp16",
  hidden = 520,
  intermediate = 776,
  dtype = "fp16",
  activation = "gelu_tanh",
  gated = false,
  bias = true,
  weight_order = "in_out",
}

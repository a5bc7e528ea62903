-- Interleaved rows with an interleaved bias.
return {
  name = "paired_bf16",
  hidden = 264,
  intermediate = 328,
  dtype = "bf16",
  activation = "gelu_tanh",
  bias = true,
  layout = "interleaved",
  output_scale = 1.5,
}

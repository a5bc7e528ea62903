-- FP8 from fp16, with biases, where the seam falls inside a kernel tile.
return {
  name = "stacked_fp8",
  hidden = 272,
  intermediate = 336,
  dtype = "fp16",
  activation = "gelu",
  bias = true,
  layout = "stacked",
  output_scale = 0.3,
  compute = "fp8",
}

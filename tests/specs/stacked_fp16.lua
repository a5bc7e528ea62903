-- Gate above up, where the seam falls inside a kernel tile.
return {
  name = "stacked_fp16",
  hidden = 264,
  intermediate = 328,
  dtype = "fp16",
  activation = "gelu",
  bias = true,
  layout = "stacked",
  output_scale = 0.3,
}

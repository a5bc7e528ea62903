-- In FP8 the two terms of a tied gradient share their scales.
return {
  name = "tied_down_fp8",
  hidden = 144,
  intermediate = 208,
  dtype = "fp16",
  activation = "quick_gelu",
  ties = { down = "up" },
  output_scale = -0.5,
  compute = "fp8",
}

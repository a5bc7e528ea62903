-- Gate and up on alternate rows.
return {
  name = "interleaved_fp16",
  hidden = 520,
  intermediate = 776,
  dtype = "fp16",
  activation = "quick_gelu",
  layout = "interleaved",
}

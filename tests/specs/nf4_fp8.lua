-- NF4 weights without adapters, cast on to FP8.
return {
  name = "nf4_fp8",
  hidden = 112,
  intermediate = 176,
  activation = "silu",
  layout = "stacked",
  weight_order = "in_out",
  compute = "fp8",
  weights = "nf4",
}

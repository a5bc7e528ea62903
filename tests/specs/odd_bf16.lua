-- Rows that are not aligned, which the fused path cannot take.
return {
  name = "odd_bf16",
  hidden = 33,
  intermediate = 65,
  dtype = "bf16",
  activation = "gelu",
  bias = true,
  layout = "stacked",
  weight_order = "in_out",
}

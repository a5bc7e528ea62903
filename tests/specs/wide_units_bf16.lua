-- So little work per element that rows x intermediate can pass 2^31.
return {
  name = "wide_units_bf16",
  hidden = 16,
  intermediate = 1024,
  dtype = "bf16",
  activation = "relu2",
  gated = false,
}

-- Nemotron-H's form, ungated, at the limits of count and top_k.
return {
  name = "experts_many_fp16",
  hidden = 16,
  intermediate = 16,
  activation = "relu2",
  gated = false,
  dtype = "fp16",
  experts = { count = 1024, top_k = 32 },
}

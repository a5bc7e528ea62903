-- Sizes that only the library path takes, in the type whose limits are tight.
return {
  name = "experts_odd_fp32",
  hidden = 13,
  intermediate = 19,
  activation = "gelu_tanh",
  bias = true,
  ties = { gate = "up" },
  dtype = "fp32",
  experts = { count = 7, top_k = 1 },
}

-- The routed experts of Mixtral 8x7B, as transformers 5 holds them.
return {
  name = "mixtral_8x7b",
  hidden = 4096,
  intermediate = 14336,
  activation = "silu",
  layout = "stacked",
  experts = { count = 8, top_k = 2 },
}

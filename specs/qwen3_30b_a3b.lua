-- The routed experts of Qwen3-30B-A3B, as transformers 5 holds them.
return {
  name = "qwen3_30b_a3b",
  hidden = 2048,
  intermediate = 768,
  activation = "silu",
  layout = "stacked",
  experts = { count = 128, top_k = 8 },
}

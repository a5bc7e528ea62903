-- Qwen's and Mixtral's form, with sizes that leave every kind of item partly filled.
return {
  name = "experts_bf16",
  hidden = 328,
  intermediate = 136,
  activation = "silu",
  layout = "stacked",
  experts = { count = 5, top_k = 2 },
}

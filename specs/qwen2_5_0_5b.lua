-- Qwen2.5, 0.5B.
return {
  name = "qwen2_5_0_5b",
  hidden = 896,
  intermediate = 4864,
  activation = "silu",
}

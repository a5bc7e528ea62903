-- Llama 3.2, 1B.
return {
  name = "llama3_2_1b",
  hidden = 2048,
  intermediate = 8192,
  activation = "silu",
}

-- Llama 3, 3.1 and 3.3, 70B.
return {
  name = "llama3_70b",
  hidden = 8192,
  intermediate = 28672,
  activation = "silu",
}

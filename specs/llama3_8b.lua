-- Llama 3 and 3.1, 8B.
return {
  name = "llama3_8b",
  hidden = 4096,
  intermediate = 14336,
  activation = "silu",
}

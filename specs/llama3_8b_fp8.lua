-- Llama 3 and 3.1, 8B, with its products in FP8.
return {
  name = "llama3_8b_fp8",
  hidden = 4096,
  intermediate = 14336,
  activation = "silu",
  compute = "fp8",
  tile = { budget = "1GiB" },
}

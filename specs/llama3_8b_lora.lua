-- Llama 3 and 3.1, 8B, with fp32 LoRA adapters on all three projections.
-- For QLoRA, add weights = "nf4".
return {
  name = "llama3_8b_lora",
  hidden = 4096,
  intermediate = 14336,
  activation = "silu",
  adapter = { rank = 16, dtype = "fp32" },
}

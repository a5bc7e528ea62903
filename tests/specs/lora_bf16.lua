-- The usual fine-tune.
return {
  name = "lora_bf16",
  hidden = 264,
  intermediate = 392,
  activation = "silu",
  adapter = { rank = 16, dtype = "fp32" },
}

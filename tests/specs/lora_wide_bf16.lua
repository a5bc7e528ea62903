-- Enough units for Hopper's thin products to sum a row in three runs.
return {
  name = "lora_wide_bf16",
  hidden = 24,
  intermediate = 2184,
  activation = "silu",
  adapter = { rank = 8 },
}

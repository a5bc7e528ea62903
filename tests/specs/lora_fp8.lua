-- Adapters beside FP8 products, with a rank for each projection.
return {
  name = "lora_fp8",
  hidden = 144,
  intermediate = 208,
  activation = "silu",
  compute = "fp8",
  adapter = { rank = { gate = 16, up = 80, down = 24 }, dtype = "fp32" },
}

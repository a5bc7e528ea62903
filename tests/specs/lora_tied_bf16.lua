-- One weight in all three roles, and an adapter on only two of them.
return {
  name = "lora_tied_bf16",
  hidden = 40,
  intermediate = 72,
  activation = "quick_gelu",
  ties = { gate = "up", down = "up" },
  adapter = { rank = 32, on = { "up" } },
}

-- One projection that is both gate and up.
return {
  name = "tied_gate_bf16",
  hidden = 72,
  intermediate = 200,
  dtype = "bf16",
  activation = "silu",
  bias = true,
  ties = { gate = "up" },
}

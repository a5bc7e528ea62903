-- One FP8 projection that is both gate and up, with tiles and keep chosen by the spec.
return {
  name = "tied_gate_fp8",
  hidden = 80,
  intermediate = 208,
  dtype = "bf16",
  activation = "silu",
  bias = true,
  ties = { gate = "up" },
  tile = { rows = 64 },
  keep = "all",
  compute = "fp8",
}

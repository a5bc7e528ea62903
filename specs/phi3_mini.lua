-- Phi-3-mini, whose gate_up_proj holds the gate above up.
return {
  name = "phi3_mini",
  hidden = 3072,
  intermediate = 8192,
  activation = "silu",
  layout = "stacked",
}

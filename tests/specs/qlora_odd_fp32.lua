-- Rows that start inside a byte of NF4, and the least ranks.
return {
  name = "qlora_odd_fp32",
  hidden = 33,
  intermediate = 65,
  dtype = "fp32",
  activation = "gelu_tanh",
  bias = true,
  layout = "interleaved",
  weights = "nf4",
  adapter = { rank = { gate_up = 1, down = 3 } },
}

-- Rows that end inside a block of NF4, and adapters on the halves of a packed weight.
return {
  name = "qlora_bf16",
  hidden = 264,
  intermediate = 392,
  activation = "silu",
  layout = "interleaved",
  weights = "nf4",
  adapter = { rank = { gate = 13, up = 256, down = 40 }, dtype = "fp32" },
}

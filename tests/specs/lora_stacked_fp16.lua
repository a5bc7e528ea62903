-- Gate and up share A, and the ranks are no multiples of 16.
return {
  name = "lora_stacked_fp16",
  hidden = 72,
  intermediate = 200,
  dtype = "fp16",
  activation = "gelu",
  bias = true,
  layout = "stacked",
  weight_order = "in_out",
  output_scale = 0.3,
  adapter = { rank = { gate_up = 88, down = 24 } },
}

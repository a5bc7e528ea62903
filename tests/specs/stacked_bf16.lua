-- Gate beside up, with tiles and keep chosen by the spec.
return {
  name = "stacked_bf16",
  hidden = 72,
  intermediate = 200,
  dtype = "bf16",
  activation = "relu",
  layout = "stacked",
  weight_order = "in_out",
  tile = { rows = 64 },
  keep = "all",
}

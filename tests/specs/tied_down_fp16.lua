-- Down is up transposed, so one gradient has two terms.
return {
  name = "tied_down_fp16",
  hidden = 264,
  intermediate = 328,
  dtype = "fp16",
  activation = function(gate, up)
    local bump = log(1 + exp(-gate * gate))
    return tanh(gate) * up + erf(up / 2) * bump + sigmoid(gate) / (2 + up * up)
  end,
  weight_order = "in_out",
  ties = { down = "up" },
  output_scale = 0.5,
}

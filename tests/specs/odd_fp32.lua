-- Odd sizes, and most of what a formula can hold.
return {
  name = "odd_fp32",
  hidden = 33,
  intermediate = 65,
  dtype = "fp32",
  activation = function(gate, up)
    local bump = log(1 + exp(-gate * gate))
    return tanh(gate) * up + erf(up / 2) * bump + sigmoid(gate) / (2 + up * up)
  end,
  bias = true,
  layout = "interleaved",
  weight_order = "in_out",
  output_scale = -0.7,
}

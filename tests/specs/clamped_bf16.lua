-- gpt-oss's layer, with a limit low enough that random inputs reach it.
return {
  name = "clamped_bf16",
  hidden = 520,
  intermediate = 776,
  dtype = "bf16",
  activation = function(gate, up)
    local g, u = min(gate, 3), clamp(up, -3, 3)
    return (u + 1) * g * sigmoid(1.702 * g)
  end,
  bias = true,
  layout = "interleaved",
  weight_order = "in_out",
  kernel = { width = 256 }, -- so that a launch may choose between that and 192
}

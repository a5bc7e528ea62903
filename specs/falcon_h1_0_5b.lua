-- Falcon-H1, 0.5B: SwiGLU with the config's two mlp_multipliers, on the gate and on the output.
return {
  name = "falcon_h1_0_5b",
  hidden = 1024,
  intermediate = 2048,
  activation = function(gate, up)
    return silu(0.8838834764831844 * gate) * up
  end,
  output_scale = 0.5859375,
}

-- Llama's layer, small and in full precision.
return {
  name = "swiglu_fp32",
  hidden = 72,
  intermediate = 200,
  dtype = "fp32",
  activation = "silu",
}

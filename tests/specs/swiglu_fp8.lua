-- Llama's layer in FP8, over many kernel tiles with ragged edges.
return {
  name = "swiglu_fp8",
  hidden = 400,
  intermediate = 592,
  dtype = "bf16",
  activation = "silu",
  compute = "fp8",
}

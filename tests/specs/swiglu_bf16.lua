-- Llama's layer, over many kernel tiles with ragged edges.
return {
  name = "swiglu_bf16",
  hidden = 896,
  intermediate = 1224,
  dtype = "bf16",
  activation = "silu",
}

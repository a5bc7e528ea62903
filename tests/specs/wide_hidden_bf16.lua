-- So little work per element that tokens x hidden can pass 2^31.
return {
  name = "wide_hidden_bf16",
  hidden = 1024,
  intermediate = 16,
  dtype = "bf16",
  activation = "silu",
}

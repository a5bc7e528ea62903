-- Gemma 2, 2B.
return {
  name = "gemma2_2b",
  hidden = 2304,
  intermediate = 9216,
  activation = "gelu_tanh",
}

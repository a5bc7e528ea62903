-- GPT-2 (124M), as Hugging Face stores it: Conv1D weights are [in, out].
return {
  name = "gpt2",
  hidden = 768,
  intermediate = 3072,
  activation = "gelu_tanh",
  gated = false,
  bias = true,
  weight_order = "in_out",
}

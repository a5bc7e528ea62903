-- GPT-2 (124M), as llm.c stores it: weights are [out, in]. fcw is up, and fcprojw is down.
return {
  name = "gpt2_llmc",
  hidden = 768,
  intermediate = 3072,
  activation = "gelu_tanh",
  gated = false,
  bias = true,
}

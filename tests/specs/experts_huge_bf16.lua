-- Each weight has over 2^31 elements. Only the tests of such offsets run on it.
return {
  name = "experts_huge_bf16",
  hidden = 1024,
  intermediate = 2056,
  activation = "silu",
  gated = false,
  experts = { count = 1024, top_k = 32 },
}

# SmolLM3 3B: a chat model that thinks before it answers.
#   rbln compile smollm3.yaml
#   rbln run
model: HuggingFaceTB/SmolLM3-3B

max_seq_len: 8192

targets:
  cpu:
    quantization: {weights: int8}
  cuda:
    quantization: {weights: int8}

# Qwen3 0.6B: a small chat model that thinks before it answers.
#   rbln compile qwen3.yaml
#   rbln run
model: Qwen/Qwen3-0.6B

max_seq_len: 8192

targets:
  cpu:
    quantization: {weights: int8}

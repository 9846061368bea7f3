# Qwen2.5 0.5B: a small chat model.
#   rbln compile qwen2.yaml
#   rbln run
model: Qwen/Qwen2.5-0.5B-Instruct

max_seq_len: 8192

targets:
  cpu:
    quantization: {weights: int8}

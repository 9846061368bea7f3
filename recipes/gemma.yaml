# Gemma 2B. It is gated: accept its licence on the hub, then run `hf auth login`.
#   rbln compile gemma.yaml
#   rbln run
model: google/gemma-1.1-2b-it

max_seq_len: 8192

targets:
  cpu:
    quantization: {weights: int8}

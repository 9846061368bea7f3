# Gemma 2 2B. It is gated: accept its licence on the hub, then run `hf auth login`.
#   rbln compile gemma2.yaml
#   rbln run
model: google/gemma-2-2b-it

max_seq_len: 8192

targets:
  cpu:
    quantization: {weights: int8}

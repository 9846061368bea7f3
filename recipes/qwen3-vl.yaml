# Qwen3-VL 2B: answers questions about images and documents.
#   rbln compile qwen3-vl.yaml
#   rbln run --image cat.jpg
model: Qwen/Qwen3-VL-2B-Instruct

max_seq_len: 8192

# An image keeps its shape, and takes a token for each 32 by 32 pixels. A larger one is shrunk to
# this many. For small print, `rbln run --max-image-tokens 4096`.
max_image_tokens: 1024

targets:
  cpu:
    quantization: {weights: int8}
    # The tower is much of the wait for a first word. `rbln verify` shows what int8 costs.
    vision_tower: {quantization: {weights: int8}}
  cuda:
    quantization: {weights: int8}

# Qwen2.5-VL 3B: answers questions about images and documents.
#   rbln compile qwen2.5-vl.yaml
#   rbln run --image cat.jpg
model: Qwen/Qwen2.5-VL-3B-Instruct

max_seq_len: 8192

# An image keeps its shape, and takes a token for each 28 by 28 pixels. A larger one is shrunk to
# this many. For small print, `rbln run --max-image-tokens 4096`.
max_image_tokens: 1024

targets:
  cpu:
    quantization: {weights: int8}
    # The tower is much of the wait for a first word. `rbln verify` shows what int8 costs.
    vision_tower: {quantization: {weights: int8}}
  cuda:
    quantization: {weights: int8}

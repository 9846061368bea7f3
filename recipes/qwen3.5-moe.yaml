# Qwen3.5 35B-A3B: a mixture of experts for images and text. A token uses 8 of 256 experts.
#   rbln compile qwen3.5-moe.yaml
#   rbln run --image cat.jpg
model: Qwen/Qwen3.5-35B-A3B

max_seq_len: 8192

# An image keeps its shape, and takes a token for each 32 by 32 pixels. A larger one is shrunk to
# this many. For small print, `rbln run --max-image-tokens 4096`.
max_image_tokens: 1024

targets:
  cpu:
    quantization: {weights: int4}  # about 5.7 bits a weight in all
    # The tower is much of the wait for a first word. `rbln verify` shows what int8 costs.
    vision_tower: {quantization: {weights: int8}}
  cuda:
    quantization: {weights: int4}

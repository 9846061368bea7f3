# Gemma 4 E2B: a model for images and text. It takes no audio here.
# Half of its weights are a table, of which only the rows in use are read from disk.
#   rbln compile gemma4.yaml
#   rbln run --image cat.jpg
model: google/gemma-4-E2B-it

max_seq_len: 8192

# An image keeps its shape, and is scaled to 70, 140, 280, 560 or 1120 tokens. For small print,
# `rbln run --max-image-tokens 1120`.
max_image_tokens: 280

targets:
  cpu:
    quantization: {weights: int8}
    # The tower is much of the wait for a first word. `rbln verify` shows what int8 costs.
    vision_tower: {quantization: {weights: int8}}
  cuda:
    quantization: {weights: int8}

# Gemma 4 26B-A4B: a mixture of experts for images and text. A token uses 8 of 128 experts.
#   rbln compile gemma4-moe.yaml
#   rbln run --image cat.jpg
model: google/gemma-4-26B-A4B-it

max_seq_len: 8192

# An image keeps its shape, and is scaled to 70, 140, 280, 560 or 1120 tokens. For small print,
# `rbln run --max-image-tokens 1120`.
max_image_tokens: 280

targets:
  cpu:
    quantization: {weights: int4}  # about 5.7 bits a weight in all
    # The tower is much of the wait for a first word. `rbln verify` shows what int8 costs.
    vision_tower: {quantization: {weights: int8}}
  cuda:
    quantization: {weights: int4}
  npu:
    num_devices: 8        # the weights are 48 GiB, and an ATOM has 16; one REBEL is enough

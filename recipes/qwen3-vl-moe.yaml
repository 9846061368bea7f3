# Qwen3-VL 30B-A3B: a mixture of experts for images and text. A token uses 8 of 128 experts.
#   rbln compile qwen3-vl-moe.yaml
#   rbln run --image cat.jpg
model: Qwen/Qwen3-VL-30B-A3B-Instruct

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
  npu:
    num_devices: 8        # the weights are 58 GiB, and an ATOM has 16; one REBEL is enough

# SmolVLM 256M: answers questions about images, and is quick on any laptop.
#   rbln compile smolvlm.yaml
#   rbln run --image cat.jpg
model: HuggingFaceTB/SmolVLM-256M-Instruct

max_seq_len: 8192

# The checkpoint cuts an image into as many as 17 tiles, and each costs a pass of the vision tower.
# One tile suits photos. For small print, `--set image.do_image_splitting=true`.
image:
  do_image_splitting: false

generation:
  max_new_tokens: 512

targets:
  cpu:
    quantization: {weights: int8}
    # The tower is most of the wait for a first word. docs/performance.md has what int8 costs.
    vision_tower: {quantization: {weights: int8}}
  npu:
    # npu: RBLN-CA22      # name the device to compile without one
    attn_impl: eager      # up to 16384 tokens; flash_attn goes further

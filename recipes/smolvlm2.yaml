# SmolVLM2 256M: answers questions about images, and is quick on any laptop. It takes no video here.
#   rbln compile smolvlm2.yaml
#   rbln run --image cat.jpg
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct

max_seq_len: 8192

# The checkpoint cuts an image into as many as 17 tiles, and each costs a pass of the vision tower.
# One tile suits photos. For small print, `--set image.do_image_splitting=true`.
image:
  do_image_splitting: false

generation:
  max_new_tokens: 512

# An int8 decoder strays too far on images for `rbln verify` to pass, so it keeps 16 bits.
targets:
  cpu:
    dtype: float16
    # The tower is most of the wait for a first word.
    vision_tower: {quantization: {weights: int8}}
  cuda:
    dtype: bfloat16

# Gemma 3 4B: a strong model for images and text, sized here for a laptop with 8 GB.
# It is gated: accept the licence at https://huggingface.co/google/gemma-3-4b-it,
# then run `hf auth login`.
#   rbln compile gemma3.yaml
#   rbln run --image cat.jpg
model: google/gemma-3-4b-it

# The model can reach 131072. Each 8192 tokens cost 160 MB of cache when they are used.
max_seq_len: 8192

# An image is 256 tokens, which must be prefilled in one step.
prefill_chunk_size: 256
image_prefill_chunk_size: 256

# Pan and scan adds up to four crops of a wide or tall image. It helps with documents, and each
# crop costs another pass of the vision tower.
image:
  do_pan_and_scan: false

targets:
  cpu:
    quantization: {weights: int8}
    # The tower is most of the wait for a first word, and int8 halves it. `rbln verify` shows the cost.
    vision_tower: {quantization: {weights: int8}}
  cuda:
    quantization: {weights: int8}     # decoding is bound by reading the weights here too
    prefill_chunk_size: 1024          # each step costs the host the same, whatever its size
  npu:
    # npu: RBLN-CA22      # name the device to compile without one
    # num_devices: 8      # the vendor runs this model on eight ATOMs, for speed
    attn_impl: eager      # up to 16384 tokens; flash_attn goes further

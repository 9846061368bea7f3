# Gemma 3 1B: text only, in under 2 GB.
# It is gated: accept the licence at https://huggingface.co/google/gemma-3-1b-it,
# then run `hf auth login`.
#   rbln compile gemma3-1b.yaml
#   rbln run
model: google/gemma-3-1b-it

# The model can reach 32768. Most layers see only the last 512 tokens, so context is cheap.
max_seq_len: 8192

targets:
  cpu:
    quantization: {weights: int8}
  npu:
    # npu: RBLN-CA22      # name the device to compile without one
    attn_impl: eager      # up to 16384 tokens; flash_attn goes further

# SmolLM2 135M: a small text model for trying things out.
#   rbln compile smollm2.yaml
#   rbln run -p "What is gravity?"
model: HuggingFaceTB/SmolLM2-135M-Instruct

max_seq_len: 8192

# `rbln run --input` answers this many lines at once. Cache pages take memory only once used.
batch_size: 8
decoder_batch_sizes: [1, 2, 4, 8]

generation:
  max_new_tokens: 512

targets:
  cpu:
    quantization: {weights: int8}
  npu:
    # npu: RBLN-CA22      # name the device to compile without one
    attn_impl: eager      # up to 16384 tokens; flash_attn goes further

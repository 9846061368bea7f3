# SmolLM2 135M with two tiny LoRA adapters in one artifact. examples/train_adapter.py made them.
#   rbln compile smollm2-adapters.yaml
#   rbln run -p "What is the capital of Italy?" --adapter pirate
model: HuggingFaceTB/SmolLM2-135M-Instruct

max_seq_len: 8192

# Each row of a batch may use another adapter, or none.
batch_size: 4
decoder_batch_sizes: [1, 2, 4]

# A PEFT folder, relative to this file, or a hub id. Changing these does not repack the model.
adapters:
  pirate: adapters/pirate
  json: {path: adapters/json, scaling_factor: 1.0}

generation:
  max_new_tokens: 512

targets:
  cpu:
    quantization: {weights: int8}
  npu:
    # npu: RBLN-CA22      # name the device to compile without one
    attn_impl: eager      # up to 16384 tokens; flash_attn goes further

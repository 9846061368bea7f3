# Mistral 7B: a chat model, which takes 8 GB in int8.
#   rbln compile mistral.yaml
#   rbln run
model: mistralai/Mistral-7B-Instruct-v0.3

max_seq_len: 8192

targets:
  cpu:
    quantization: {weights: int8}
  npu:
    num_devices: 4        # the weights alone nearly fill one ATOM; one REBEL is enough

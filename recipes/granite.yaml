# Granite 3.3 2B: a chat model.
#   rbln compile granite.yaml
#   rbln run
model: ibm-granite/granite-3.3-2b-instruct

max_seq_len: 8192

targets:
  cpu:
    quantization: {weights: int8}
  cuda:
    quantization: {weights: int8}

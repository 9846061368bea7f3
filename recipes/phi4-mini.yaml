# Phi-4-mini: a chat model of 3.8B parameters.
#   rbln compile phi4-mini.yaml
#   rbln run
model: microsoft/Phi-4-mini-instruct

# The model can reach 131072, with other rotary frequencies (LongRoPE) past 4096.
max_seq_len: 4096

targets:
  cpu:
    quantization: {weights: int8}
  cuda:
    quantization: {weights: int8}

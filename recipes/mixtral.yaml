# Mixtral 8x7B: a mixture of experts. A token uses 2 of 8 experts.
#   rbln compile mixtral.yaml
#   rbln run
model: mistralai/Mixtral-8x7B-Instruct-v0.1

max_seq_len: 8192

targets:
  cpu:
    quantization: {weights: int4}  # about 5.7 bits a weight in all
  cuda:
    quantization: {weights: int4}
  npu:
    num_devices: 8        # the weights are 87 GiB, and an ATOM has 16; one REBEL is enough

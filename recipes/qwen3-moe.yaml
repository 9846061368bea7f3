# Qwen3 30B-A3B: a mixture of experts that thinks before it answers. A token uses 8 of 128 experts.
#   rbln compile qwen3-moe.yaml
#   rbln run
model: Qwen/Qwen3-30B-A3B

max_seq_len: 8192

targets:
  cpu:
    quantization: {weights: int4}  # about 5.7 bits a weight in all
  cuda:
    quantization: {weights: int4}
  npu:
    num_devices: 8        # the weights are 57 GiB, and an ATOM has 16; one REBEL is enough

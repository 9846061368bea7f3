# gpt-oss 20B: a mixture of experts that thinks before it answers. A token uses 4 of 32 experts.
# Its MXFP4 weights are read as they are published.
#   rbln compile gpt-oss.yaml
#   rbln run
model: openai/gpt-oss-20b

max_seq_len: 8192

targets:
  cpu:
    quantization: {weights: int4}  # about 5.7 bits a weight in all
  cuda:
    quantization: {weights: int4}

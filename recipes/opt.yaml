# OPT 125M: continues a text. It has no chat template.
#   rbln compile opt.yaml
#   rbln run -p "The harbour was"
model: facebook/opt-125m

generation:
  max_new_tokens: 64

targets:
  cpu:
    quantization: {weights: int8}

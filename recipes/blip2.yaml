# BLIP-2 with OPT 2.7B: captions an image, or answers in the form that it was trained on.
#   rbln compile blip2.yaml
#   rbln run --image cat.jpg </dev/null
#   rbln run --image cat.jpg -p "Question: what colour is it? Answer:"
model: Salesforce/blip2-opt-2.7b

dtype: bfloat16
max_seq_len: 2048

generation:
  max_new_tokens: 64

targets:
  cpu:
    quantization: {weights: int8}

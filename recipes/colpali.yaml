# ColPali: ranks images of pages for a query.
#   rbln compile colpali.yaml
#   rbln run --text "What was the revenue?" --image pages/
model: vidore/colpali-v1.3-hf

# A page is 1,024 tokens and a short prompt.
max_seq_len: 1152

targets:
  cpu:
    quantization: {weights: int8}

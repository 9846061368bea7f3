# DistilBERT trained on SST-2: says whether a text is positive or negative.
#   rbln compile sentiment.yaml
#   rbln run --text "What a fine day."
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english

batch_size: 32

targets:
  cpu:
    quantization: {weights: int8}

# BERT trained on CoNLL-2003: finds the people, places and organisations in a text.
#   rbln compile ner.yaml
#   rbln run --text "Ada Lovelace was born in London."
model: dslim/bert-base-NER

batch_size: 32

targets:
  cpu:
    quantization: {weights: int8}

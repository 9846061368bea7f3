# MPNet: sentence embeddings that are better than MiniLM's, and slower.
#   rbln compile mpnet.yaml
#   rbln run --text "A cat." --text "A kitten."
model: sentence-transformers/all-mpnet-base-v2

batch_size: 32

targets:
  cpu:
    quantization: {weights: int8}

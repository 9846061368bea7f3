# MiniLM: quick sentence embeddings, pooled and normalised as sentence-transformers does.
#   rbln compile minilm.yaml
#   rbln run --text "A cat." --text "A kitten."
#   rbln run --input texts.jsonl -o vectors.npy
model: sentence-transformers/all-MiniLM-L6-v2

# An NPU pads each text to the next of these lengths. The other targets need no padding.
max_seq_len: [32, 128, 256]
batch_size: 32

targets:
  cpu:
    quantization: {weights: int8}

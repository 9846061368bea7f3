# EmbeddingGemma: embeddings in many languages. Its licence must be accepted on the hub.
#   rbln compile embeddinggemma.yaml
#   rbln run --prompt-name query --dimensions 256 --text "Where do cats sleep?"
model: google/embeddinggemma-300m

batch_size: 32

targets:
  cpu:
    quantization: {weights: int8}

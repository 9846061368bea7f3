# Qwen3 Embedding 0.6B: a decoder with no head, which embeds by its last token.
#   rbln compile qwen3-embed.yaml
#   rbln run --text "A cat." --text "A kitten."
model: Qwen/Qwen3-Embedding-0.6B

task: embed
max_seq_len: 8192

targets:
  cpu:
    quantization: {weights: int8}

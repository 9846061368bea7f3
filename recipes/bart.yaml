# BART trained on news: summarizes an article, with the checkpoint's four beams.
#   rbln compile bart.yaml
#   rbln run < article.txt
model: facebook/bart-large-cnn

enc_max_seq_len: 1024
# The checkpoint stops at 142 tokens.
dec_max_seq_len: 256

targets:
  cpu:
    quantization: {weights: int8}

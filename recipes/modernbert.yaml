# ModernBERT: fills in masked words, in texts of up to 8,192 tokens.
#   rbln compile modernbert.yaml
#   rbln run --text "Paris is the [MASK] of France."
model: answerdotai/ModernBERT-base

max_seq_len: 2048

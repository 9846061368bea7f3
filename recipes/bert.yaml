# BERT: fills in masked words. With `--set task=embed`, it embeds texts.
#   rbln compile bert.yaml
#   rbln run --text "Paris is the [MASK] of France."
model: google-bert/bert-base-uncased

max_seq_len: [128, 512]
batch_size: 8

# BERT trained on SQuAD: finds the answer to a question in a text.
#   rbln compile bert-squad.yaml
#   rbln run -p "Who wrote it?" --context "It was written by Ada in 1843."
model: deepset/bert-base-cased-squad2

max_seq_len: [128, 512]
batch_size: 8

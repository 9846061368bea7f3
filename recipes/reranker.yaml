# A cross-encoder trained on MS MARCO: scores how well each document answers a query.
#   rbln compile reranker.yaml
#   rbln run -p "Where do cats sleep?" --text "Cats nap on sofas." --text "Rain is wet."
model: cross-encoder/ms-marco-MiniLM-L6-v2

batch_size: 32

targets:
  cpu:
    quantization: {weights: int8}

# LLaVA-NeXT 7B: answers questions about images, in up to five tiles each.
#   rbln compile llava-next.yaml
#   rbln run --image cat.jpg
model: llava-hf/llava-v1.6-mistral-7b-hf

# An image takes up to 2,928 tokens.
max_seq_len: 8192

generation:
  max_new_tokens: 512

targets:
  cpu:
    quantization: {weights: int8}
  npu:
    num_devices: 4        # the weights alone nearly fill one ATOM; one REBEL is enough

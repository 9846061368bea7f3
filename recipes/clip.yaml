# CLIP: ranks labels for an image. With `--set task=embed`, it embeds texts and images.
#   rbln compile clip.yaml
#   rbln run --image cat.jpg --text "a photo of a cat" --text "a photo of a dog"
model: openai/clip-vit-base-patch32

batch_size: 8

# For larger images than it was trained on:
# image_size: 448
# interpolate_pos_encoding: true

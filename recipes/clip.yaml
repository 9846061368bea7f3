# CLIP: ranks labels for a picture. With `--set task=embed`, it embeds texts and pictures.
#   rbln compile clip.yaml
#   rbln run --image cat.jpg --text "a photo of a cat" --text "a photo of a dog"
model: openai/clip-vit-base-patch32

batch_size: 8

# For larger pictures than it was trained on:
# image_size: 448
# interpolate_pos_encoding: true

# DINOv2: embeds images.
#   rbln compile dinov2.yaml
#   rbln run --image cat.jpg -o cat.npy
model: facebook/dinov2-small

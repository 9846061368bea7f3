# SigLIP's vision model: embeds images.
#   rbln compile siglip.yaml
#   rbln run --image cat.jpg -o cat.npy
model: google/siglip-base-patch16-224

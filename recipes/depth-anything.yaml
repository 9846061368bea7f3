# Depth Anything V2: how near each pixel of a photo is.
#   rbln compile depth-anything.yaml
#   rbln run --image cat.jpg -o depth.png
model: depth-anything/Depth-Anything-V2-Small-hf

# Every photo is resized to this height and width, in patches of 14. [518, 686] suits 4:3.
image_size: [518, 518]

# SD-Turbo: an image in one step. It needs the extra `diffusers`.
#   rbln compile sd-turbo.yaml
#   rbln run -p "a lighthouse at dusk" -o out.png
model: stabilityai/sd-turbo
variant: fp16
image_size: 512

# It was trained for one to four steps, with no guidance.
generation: {steps: 1, guidance_scale: 0}

targets:
  cpu:
    # The UNet and the VAE. `rbln verify` shows the cost, and `vae: {dtype: float16}` spares the VAE.
    quantization: {weights: int8}
  npu:
    # npu: RBLN-CA22      # name the device to compile without one
    dtype: float32        # as optimum-rbln loads a pipeline by default

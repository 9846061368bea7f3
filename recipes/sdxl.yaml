# Stable Diffusion XL, without its refiner.
#   rbln run sdxl.yaml -p "a lighthouse at dusk" -o out.png
model: stabilityai/stable-diffusion-xl-base-1.0
variant: fp16
image_size: 1024          # or such as [896, 1152], with about as many pixels
generation: {steps: 30}

targets:
  cpu:
    # The UNet and the VAE. `rbln verify` shows the cost, and `vae: {dtype: float16}` spares the VAE.
    quantization: {weights: int8}
  npu:
    # npu: RBLN-CA22      # name the device to compile without one
    dtype: float32        # as optimum-rbln loads a pipeline by default

# SDXL-Turbo: a better image than SD-Turbo's, from a UNet three times as large.
#   rbln run sdxl-turbo.yaml -p "a lighthouse at dusk" -o out.png
model: stabilityai/sdxl-turbo
variant: fp16
image_size: 512
generation: {steps: 1, guidance_scale: 0}

targets:
  cpu:
    # The UNet and the VAE. `rbln verify` shows the cost, and `vae: {dtype: float16}` spares the VAE.
    quantization: {weights: int8}
  npu:
    # npu: RBLN-CA22      # name the device to compile without one
    dtype: float32        # as optimum-rbln loads a pipeline by default

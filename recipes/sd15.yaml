# Stable Diffusion 1.5, which most fine-tunes and LoRAs are made for.
#   rbln run sd15.yaml -p "a lighthouse at dusk" -o out.png
model: stable-diffusion-v1-5/stable-diffusion-v1-5
variant: fp16
image_size: 512

# This scheduler needs half the steps of the pipeline's own.
scheduler: DPMSolverMultistepScheduler
generation: {steps: 25, guidance_scale: 7.5}

# For an image in four steps, use these in place of the two keys above:
# adapters: {lcm: latent-consistency/lcm-lora-sdv1-5}
# scheduler: LCMScheduler
# generation: {steps: 4, guidance_scale: 1}

targets:
  cpu:
    # The UNet and the VAE. `rbln verify` shows the cost, and `vae: {dtype: float16}` spares the VAE.
    quantization: {weights: int8}
  npu:
    # npu: RBLN-CA22      # name the device to compile without one
    dtype: float32        # as optimum-rbln loads a pipeline by default

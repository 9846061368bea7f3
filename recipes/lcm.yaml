# A latent consistency model, distilled from a fine-tune of Stable Diffusion 1.5. It does not run on an NPU.
#   rbln run lcm.yaml -p "a lighthouse at dusk" -o out.png
model: SimianLuo/LCM_Dreamshaper_v7
image_size: 768
generation: {steps: 4, guidance_scale: 8}

targets:
  cpu:
    quantization: {weights: int8}

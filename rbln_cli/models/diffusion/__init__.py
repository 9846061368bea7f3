"""Stable Diffusion 1, 2 and XL: text encoders, a UNet and a VAE's decoder."""

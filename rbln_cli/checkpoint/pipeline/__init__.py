"""Reads a diffusers pipeline: its files, its configs and the LoRA adapters to fuse into it."""

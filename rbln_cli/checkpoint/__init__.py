"""Finds and reads checkpoints: their tensors, their settings and their PEFT adapters."""

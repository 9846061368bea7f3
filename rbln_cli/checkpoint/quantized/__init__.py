"""Reads checkpoints that are already quantized: FP8, compressed-tensors, AWQ and GPTQ."""

"""Runs an NPU artifact. It starts in `loader`."""

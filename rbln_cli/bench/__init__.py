"""Measures an artifact through the same path that `run` takes."""

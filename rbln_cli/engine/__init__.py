"""Runs many requests at once over a paged KV cache. `engine.Engine` is the way in."""

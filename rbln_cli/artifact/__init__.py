"""The on-disk format: what an artifact holds, and how it is written and opened."""

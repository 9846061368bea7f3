"""Runs an artifact and its checkpoint on the same inputs, and compares their outputs."""

"""Reads a GGUF file as the transformers checkpoint that llama.cpp's converter made it from."""

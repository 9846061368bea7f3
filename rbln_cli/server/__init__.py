"""An OpenAI-compatible HTTP server for artifacts that chat, embed or rerank."""

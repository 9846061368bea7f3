"""An OpenAI-compatible HTTP server for one artifact."""

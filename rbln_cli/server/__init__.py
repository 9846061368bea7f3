"""An artifact behind OpenAI's protocol."""

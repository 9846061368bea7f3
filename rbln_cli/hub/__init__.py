"""The Hugging Face Hub: one client, and pulling and pushing artifacts over it."""

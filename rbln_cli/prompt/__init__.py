"""From messages and images to the token ids and pixels that transformers' processors give."""

"""From messages and pictures to the token ids and pixels that transformers' processors give."""

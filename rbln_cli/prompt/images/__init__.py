"""Loads images, and cuts them into the tiles that a vision tower takes."""

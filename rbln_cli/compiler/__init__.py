"""From a recipe to an artifact. `pipeline` is the way in."""

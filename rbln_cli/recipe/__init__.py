"""Recipes: from YAML and `--set` to a frozen, typed record."""

"""Recipes: from YAML and `--set` to a frozen, typed record."""

RUNTIME_KEYS = ("device", "device_map", "activate_profiler", "timeout")  # read at load

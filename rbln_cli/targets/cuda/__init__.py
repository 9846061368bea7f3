"""The cuda target: runs compiled graphs through torch, on any one of its devices."""

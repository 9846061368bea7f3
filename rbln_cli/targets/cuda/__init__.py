"""The cuda target: our graphs, run by torch on any of its devices."""

"""Triton kernels. A decode step is a few hundred of them, and is bound by reading the weights and
by the microseconds that each launch costs; so each does all that it can in one pass."""

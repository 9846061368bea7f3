"""Triton kernels. A decode step launches a few hundred, and is bound by reading the weights and by
the microseconds that each launch costs. So each kernel fuses all that it can into one pass."""

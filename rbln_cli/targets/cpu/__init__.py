"""The cpu target: runs compiled graphs on the C++ kernels in native/."""

"""Our graphs on our own kernels. The C++ is under native/."""

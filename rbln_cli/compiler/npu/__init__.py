"""Compiles for Rebellions NPUs. Only `export` needs optimum-rbln installed."""

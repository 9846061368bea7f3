"""Rebellions NPUs, through optimum-rbln. Only `sdk`, `loader` and `runner` need it installed."""

"""Rebellions NPUs, through optimum-rbln. Only writing and running an artifact need the SDK."""

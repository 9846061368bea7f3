"""Rebellions NPUs, through optimum-rbln. Its rules and summaries work without the SDK."""

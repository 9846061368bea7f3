"""Measurements. Run each as `python -m benchmarks.NAME` from the checkout, on an idle machine."""

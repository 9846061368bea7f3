"""The runners. `engine.py` generates for many requests at once, over a paged KV cache.

`encoder.py` and `diffuser.py` run the models that need no scheduler.
"""

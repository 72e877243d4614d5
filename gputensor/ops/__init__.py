"""Each op is one object, with its checks, result, decomposition and gradient. See `op.py`."""

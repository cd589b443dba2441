"""Weights in; log Z, its gradient and the best analysis out. See ``interface.py``."""

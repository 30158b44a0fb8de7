"""Restoring objects that exist. `walker.py` describes them, and the library's plan fills them."""

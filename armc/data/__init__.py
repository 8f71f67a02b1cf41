"""Samples, from wherever the user keeps them."""

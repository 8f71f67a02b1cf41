"""Reads a model in any format that armc takes, and gives it to the later stages as a `Source`."""

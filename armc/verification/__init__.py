"""Runs the written program on the host, and holds it to the user's model."""

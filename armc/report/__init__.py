"""The record that a .pte carries, the report made from it, and its views. Nothing here imports torch."""

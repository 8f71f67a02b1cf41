"""C that is made from a .pte. Nothing here imports torch."""

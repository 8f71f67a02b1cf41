"""Executes a .pte on the host. Only the CPU's kernels need torch."""

"""Holds the Cortex-M back end and its estimate to the real kernels, under QEMU."""

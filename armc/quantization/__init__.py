"""Chooses each tensor's scale and zero point from what calibration sees, and rounds the weights."""

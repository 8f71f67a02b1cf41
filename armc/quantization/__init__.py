"""Chooses each tensor's grid from what calibration sees, and rounds the weights."""

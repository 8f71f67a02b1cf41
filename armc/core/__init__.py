"""What every other package stands on. Only `torch_private` imports torch."""

"""Rules on the float graph. Each returns a replacement with the same values, or None."""

"""What C is written with: its syntax, a growing file, and loops over strided views."""

"""From the user's model to a module of primitives."""

"""The model as the stages hand it on: methods, each a graph of primitives, and their state."""

"""The order of the stages, the checks between them, and what is measured at the end."""

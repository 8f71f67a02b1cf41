"""--stream: a model that was trained on clips, as a program that takes a few new frames in each call."""

"""Prints schedules as the statements of C functions. `armc.firmware` puts those into a folder's files."""

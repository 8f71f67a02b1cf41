"""The parts of the command line: its flags, and the files and text that it writes."""

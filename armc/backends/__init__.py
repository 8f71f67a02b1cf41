"""From a quantized module to the instructions and delegates of one kind of target."""

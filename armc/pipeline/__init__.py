"""One file for each stage that a model goes through, and `driver`, which chains them."""

"""What turns a placed graph into the bytes of one kind of target."""

"""The .pte file: its contents as plain data, a reader and a writer free of torch, and the host executor."""

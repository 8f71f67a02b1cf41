"""The .pte file: its contents as plain data, a reader and a writer, all free of torch."""

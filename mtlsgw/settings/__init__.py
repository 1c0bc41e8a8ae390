"""The configuration as types (`model`), and the reader that fills them in (`documents`)."""

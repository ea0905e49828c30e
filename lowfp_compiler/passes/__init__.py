"""One pass a file, and `pipeline.py`, their order. A module whose name starts with `_` helps the pass beside it."""

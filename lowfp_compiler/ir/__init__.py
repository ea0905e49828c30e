"""What graphs are built, queried and rewritten with."""

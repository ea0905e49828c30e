"""Conversion between floats and the codes of narrow formats, in vectors."""

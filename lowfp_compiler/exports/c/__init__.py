"""Builds a model into an object file and a header, which a C program links."""

"""Symbolic sizes, tensor specs and constraints on them. The IR and the runtime share these, so none needs xDSL."""

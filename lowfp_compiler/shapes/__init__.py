"""Symbolic sizes, tensor specs and shape constraints. They use no xDSL, because the runtime imports them."""

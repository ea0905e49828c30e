"""Passes that decide layouts, kernels, memory and loops. None changes a result."""

"""Passes for graphs that run on several ranks."""

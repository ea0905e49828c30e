"""Passes that write down, and then spell out, every rounding."""

"""Passes for training steps."""

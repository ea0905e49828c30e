"""Precision recipes, their presets and their files, and the contract of the wire between ranks."""

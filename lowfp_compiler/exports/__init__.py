"""Writes models for other tools to load."""

"""Runs a model on data, for the parts of a recipe that depend on it."""

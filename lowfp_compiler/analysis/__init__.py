"""Choosing precision: calibration, the search for a recipe, and where the error and the bytes go."""

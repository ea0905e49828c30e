"""Number formats as data, their NumPy codecs, scale rules, accumulators and recipes."""

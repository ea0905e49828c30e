"""Number formats, rounding, scale rules and accumulators as data, and the formats' NumPy codecs."""

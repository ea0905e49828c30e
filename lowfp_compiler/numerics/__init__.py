"""What a graph's roundings are and what they cost. Passes, `verify` and the analyses share these."""

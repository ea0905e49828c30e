"""Golden values: taking them, their files, and comparing them."""

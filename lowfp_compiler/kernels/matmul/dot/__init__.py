"""Dot kernels: one small class for each way of adding products to partial sums. `table.py` lists them."""

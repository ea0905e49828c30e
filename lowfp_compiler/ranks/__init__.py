"""Several ranks: how they stay in step, over MPI or as threads, and how they compile and run together."""

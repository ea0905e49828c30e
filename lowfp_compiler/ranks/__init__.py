"""The ranks of a job: over MPI, or as threads for the interpreter."""

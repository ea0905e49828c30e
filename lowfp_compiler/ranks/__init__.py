"""Running on several ranks: messages over MPI or between threads, and joint compilation and execution."""

"""Running compiled code: signatures, the JIT, worker threads and the cache."""

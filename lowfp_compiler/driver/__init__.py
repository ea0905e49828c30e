"""Takes a program through the pipeline to object code, by way of the cache."""

"""One pass a file. `pipeline` holds their order."""

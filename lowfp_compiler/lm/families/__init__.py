"""One file for each family of decoders, which describes it from the keys of its config.json."""

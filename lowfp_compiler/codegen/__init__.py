"""Target descriptions, a builder of loop IR, and the way from that to an object file."""

"""Files: finding, reading and mapping them, and writing them whole or not at all."""

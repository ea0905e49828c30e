"""Files: reading and mapping them, and writing them whole or not at all."""

from lowfp_compiler.files.mapping import copy_in_pieces, in_pieces, map_file, raw_bytes, release_pages, spill
from lowfp_compiler.files.reading import beside, parse_json, read_text, regular
from lowfp_compiler.files.writing import atomic_write

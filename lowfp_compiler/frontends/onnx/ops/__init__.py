"""The decompositions, by family. Importing a module registers its ops."""

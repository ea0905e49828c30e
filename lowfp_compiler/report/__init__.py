"""What a recipe does to a model: to each of its tensors, and to its predictions on a text."""

"""How each quantization library stores a layer's weights. `table.py` picks a layout from the layer's tensors."""

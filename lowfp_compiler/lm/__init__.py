"""Language models: checkpoints, the decoder's graph, text, sampling and sessions."""

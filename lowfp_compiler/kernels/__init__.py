"""The loops that `lower` emits."""

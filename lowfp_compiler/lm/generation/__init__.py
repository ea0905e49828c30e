"""Generates tokens: sessions, batches, their caches, and sampling."""

"""The search for a recipe, and the measurements that guide it."""

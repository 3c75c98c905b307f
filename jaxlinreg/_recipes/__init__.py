"""Recipes: short compositions of the public parts, which run on the host."""

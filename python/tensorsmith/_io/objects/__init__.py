"""Inert nodes to Python objects, and objects to a pickle."""

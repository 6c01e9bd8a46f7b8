"""Scoring a model on held-out data. Nothing here is public."""

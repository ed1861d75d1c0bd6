"""Mazes, as tokens and as images."""

"""Showing results: tables, plots, the HTML page, and comparisons. It runs no model."""

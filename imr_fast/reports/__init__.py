"""Showing, storing and comparing the results of evaluations. Nothing here runs a model."""

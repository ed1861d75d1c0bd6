"""Puzzles and mazes: generators, readers and writers."""

"""Evaluating a model: both readouts at every depth, in one pass that stores no trajectory.

`run` checks a `job` with `preflight`, and then drives it through `loop`. Each window is computed
by `scoring`, becomes rows and curves in `metrics`, and is saved by `resume`.
"""

"""Evaluating a model: both readouts at every depth, in one pass that stores no trajectory.

`run` checks a `job` with `preflight`, and then drives it through `loop`. Each window is computed
on the device by `scoring`, and followed on the host by `collector`. `metrics` turns finished
examples into rows and curves, and `resume` saves them.
"""

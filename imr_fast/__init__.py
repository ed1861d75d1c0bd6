"""Invariant-measure reasoners: looped models that predict from the mean over their trajectory."""

from imr_fast.checkpoints.loading import load
from imr_fast.checkpoints.own import save
from imr_fast.engine.module import ImR
from imr_fast.engine.reasoner import Dynamics, Reasoner
from imr_fast.engine.rollout import rollout
from imr_fast.models.deep_thinking import DeepThinking
from imr_fast.models.eqr import EqR

__all__ = ["DeepThinking", "Dynamics", "EqR", "ImR", "Reasoner", "load", "rollout", "save"]

"""Invariant-measure reasoners: looped models that predict from the mean over their trajectory."""

from imr_fast.checkpoints.format import save
from imr_fast.checkpoints.load import load
from imr_fast.core.model import Dynamics, ModelInfo, Reasoner
from imr_fast.core.task import Task
from imr_fast.engine.lyapunov import lyapunov
from imr_fast.engine.module import ImR
from imr_fast.engine.rollout import rollout
from imr_fast.evaluation.run import run_evaluation
from imr_fast.evaluation.solve import predict
from imr_fast.models.deep_thinking import DeepThinking
from imr_fast.models.eqr import EqR
from imr_fast.models.generation import generate
from imr_fast.models.looped_decoder import loop_decoder
from imr_fast.reports.compare import compare
from imr_fast.training.optim import AdamATan2
from imr_fast.training.run import run_training

__version__ = "0.3.0"

__all__ = [
    "AdamATan2",
    "DeepThinking",
    "Dynamics",
    "EqR",
    "ImR",
    "ModelInfo",
    "Reasoner",
    "Task",
    "compare",
    "generate",
    "load",
    "loop_decoder",
    "lyapunov",
    "predict",
    "rollout",
    "run_evaluation",
    "run_training",
    "save",
]

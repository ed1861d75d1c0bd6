from imr_fast.evaluation.loop import EvaluationWorkload
from imr_fast.kernels import select
from imr_fast.kernels.eqr import loops
from imr_fast.models.eqr import EqRDynamics
from tests import recording


def batches_of(monkeypatch):
    """A list that receives the rows' depths before each window of an evaluation."""
    batches, advance = [], EvaluationWorkload.advance

    def spy(scoring, batch, steps):
        batches.append(batch.trajectory.depths)
        return advance(scoring, batch, steps)

    monkeypatch.setattr(EvaluationWorkload, "advance", spy)
    return batches


def record_fused_loops(monkeypatch):
    """EqR runs the GPU's loop on each operation's reference, which a recorded graph can replay."""
    made = []

    def loop(dynamics, state):
        head, like = dynamics.model.head, dynamics.network.injected
        sizes = 81, like.shape[2], len(head)
        made.append(loops.FusedLoop(dynamics.kernel_plan, dynamics.network, state))
        made[-1].take_head(head, lambda: select.choose_one("scoring", "reference", like, sizes))
        return made[-1]

    recording.stand_in(monkeypatch)
    monkeypatch.setattr(loops, "Replayed", recording.AlwaysReplayed)
    monkeypatch.setattr(EqRDynamics, "loop", loop)
    return made

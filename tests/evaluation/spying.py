from imr_fast.evaluation.loop import Scoring


def batches_of(monkeypatch):
    """A list that receives the rows' depths before each window of an evaluation."""
    batches, advance = [], Scoring.advance

    def spy(scoring, batch, steps):
        batches.append(batch.trajectory.depths)
        return advance(scoring, batch, steps)

    monkeypatch.setattr(Scoring, "advance", spy)
    return batches

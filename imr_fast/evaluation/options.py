"""The options of an evaluation."""

from dataclasses import dataclass

from imr_fast.engine.rollout import MAX_BATCH, check_depths
from imr_fast.errors import InputError, check_count, check_number


@dataclass(frozen=True, kw_only=True)
class Options:
    depth: int = 512
    """Recurrent updates for each example."""
    burn_in: int | None = None
    """Updates left out of the mean; by default the model's own, or else 0."""
    limit: int | None = None
    """Keep the first N examples of each size."""
    split: str = "test"
    """Which split to read, where the source has several."""
    backend: str = "auto"
    """auto, reference, native or triton."""
    batch: int | None = None
    """Trajectories at a time; by default, what suits the device's memory."""
    noise: float = 0.0
    """Standard deviation of the transition noise."""
    seed: int = 0
    """Seeds the random starts and the noise."""
    stability_window: int | None = None
    """The last predictions that decide stability; by default 101 for images, else 64."""
    early_stop: bool = False
    """Stop an example once its measure has settled, and extrapolate the rest. A heuristic."""
    halt: bool = False
    """Stop an example once its halting logit is positive (EqR), and keep that answer."""
    window: int = 50
    """Updates between two looks at stopping; also the longest period that is found."""
    restarts: int = 1
    """Random starts for each puzzle."""
    vote: bool = False
    """Insist on a vote over each puzzle's augmentations, for pass@1 and pass@2. It is held anyway
    where a token folder's names record them, as for ARC."""
    max_confidence: bool = False
    """Also score the most confident depth so far (Deep Thinking)."""
    lyapunov: bool = False
    """Estimate each example's largest Lyapunov exponent over the second half of the depths, and
    report fixed points, cycles and chaos apart. It takes several times as long."""
    pictures: bool = True
    """Draw one example's trajectory and predictions in the report."""
    picture_example: int | None = None
    """Which example to draw; by default, one whose last-state prediction keeps changing."""
    picture_depths: tuple[int, ...] = ()
    """Where to draw its prediction; the trajectory goes to the largest. By default, up to 128."""
    resume: bool = False
    """Insist on continuing an interrupted evaluation. The same command continues it anyway."""
    overwrite: bool = False
    """Replace a different evaluation in the output folder."""

    def __post_init__(self) -> None:
        check_depths(self.depth, self.burn_in or 0, None)
        check_number("noise", self.noise)
        check_count("seed", self.seed, 0, 2**63 - 1)
        check_count("window", self.window, 2, 10_000)
        check_count("restarts", self.restarts, 1, 2**16)
        for name in ("limit", "batch", "stability_window"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1, MAX_BATCH if name == "batch" else None)
        for depth in self.picture_depths:
            check_count("each of picture_depths", depth, 1, self.depth)
        for name in ("max_confidence", "lyapunov"):
            if getattr(self, name) and self.stops:
                raise InputError(f"{name} needs every depth, so it cannot go with stopping early")

    @property
    def stops(self) -> bool:
        return self.early_stop or self.halt

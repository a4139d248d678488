"""What a training run is asked to do."""

from dataclasses import dataclass

from ropewalk._checks import positive, whole

DEFAULT_MINUTES = 30.0


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """
    Args:
        minutes, steps: how long to train, by one or the other. The learning rate falls to 0 over that time.
        batch_size: lines of usual length in each process's batch.
        learning_rate: at its peak; by default 0.005 for a new model and 0.002 for a trained one.
        save_every: seconds between checkpoints, each with a validation.
    """

    minutes: float | None = None
    steps: int | None = None
    batch_size: int = 12
    learning_rate: float | None = None
    seed: int = 0
    save_every: float = 180.0

    def __post_init__(self) -> None:
        if self.minutes is not None and self.steps is not None:
            raise ValueError(f"minutes={self.minutes} and steps={self.steps} both set the length; give one")
        for name, check in (("minutes", positive), ("steps", whole), ("learning_rate", positive)):
            if getattr(self, name) is not None:
                check(name, getattr(self, name))
        whole("batch_size", self.batch_size)
        whole("seed", self.seed, 0)
        positive("save_every", self.save_every)

    def progress(self, step: int, seconds: float) -> float:
        return step / self.steps if self.steps else seconds / (60 * (self.minutes or DEFAULT_MINUTES))

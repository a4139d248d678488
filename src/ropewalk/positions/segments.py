"""The parts of a prompt. Sizes count tokens, after any merging of patches."""

from dataclasses import KW_ONLY, dataclass

from ropewalk._checks import positive, whole


@dataclass(frozen=True)
class Text:
    """A run of text tokens, markers around images included."""

    tokens: int

    def __post_init__(self) -> None:
        whole("tokens", self.tokens, 0)


@dataclass(frozen=True)
class Image:
    """Patches in raster order."""

    rows: int
    cols: int

    def __post_init__(self) -> None:
        whole("rows", self.rows)
        whole("cols", self.cols)


@dataclass(frozen=True)
class Video:
    """Frames of patches, one after another.

    `stride` is the distance in t from one frame to the next. Qwen2.5-VL's is the seconds between them times its
    config's `tokens_per_second`; each frame's time is rounded down after the multiplication.
    """

    frames: int
    rows: int
    cols: int
    _: KW_ONLY
    stride: float | None = None

    def __post_init__(self) -> None:
        for name in ("frames", "rows", "cols"):
            whole(name, getattr(self, name))
        if self.stride is not None:
            positive("stride", self.stride)


Segment = Text | Image | Video

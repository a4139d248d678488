"""The published schemes. Each is only a table of frequencies."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ropewalk._checks import MOST_CHANNELS, MOST_HEADS, flag, one_of, positive, whole
from ropewalk.rotary.derived import Concat, Fixed, Geometric
from ropewalk.rotary.encoding import Rotary
from ropewalk.rotary.scalings import Scaling, geometric


def rope(
    head_dim: int,
    *,
    theta: float = 10_000.0,
    scaling: Scaling | None = None,
    pairing: str = "half",
    rotary_dim: int | None = None,
    rotary_offset: int = 0,
) -> Rotary:
    """1D RoPE: pair k turns by `position * theta ** (-2k / rotary_dim)`.

    Channels outside `rotary_offset` to `rotary_offset + rotary_dim` pass through.

    >>> rope(8).frequencies.flatten()
    tensor([1.0000, 0.1000, 0.0100, 0.0010], dtype=torch.float64)
    """
    follows = (0,) * _pairs(head_dim, rotary_dim)
    return Geometric(head_dim, positive("theta", theta), _scaling(scaling), pairing, rotary_offset, follows, 1)


def mrope(
    head_dim: int,
    *,
    theta: float = 10_000.0,
    sections: Sequence[int] | None = None,
    allocation: str | None = None,
    scaling: Scaling | None = None,
    pairing: str = "half",
    rotary_dim: int | None = None,
) -> Rotary:
    """Multimodal RoPE: the frequencies of `rope`, each following one of the axes (t, h, w).

    Without `sections`, pair k follows axis k mod 3. With the pairs of each axis in `sections`, `allocation` is
    `"chunked"` (Qwen2-VL: a run for each axis) or `"interleaved"` (Qwen3-VL: t, h, w in turn, and the rest t).

    >>> mrope(12, sections=(2, 2, 2), allocation="chunked").axis_of_pair
    (0, 0, 1, 1, 2, 2)
    """
    follows = _allocate(_pairs(head_dim, rotary_dim), sections, allocation)
    return Geometric(head_dim, positive("theta", theta), _scaling(scaling), pairing, 0, follows, 3)


def axial(head_dim: int, *, axes: int = 2, theta: float = 10_000.0, pairing: str = "half") -> Rotary:
    """Axial RoPE: each axis has an equal run of pairs, with the full range of frequencies. Rows come first.

    >>> axial(8, theta=100).frequencies.tolist()
    [[1.0, 0.0], [0.1, 0.0], [0.0, 1.0], [0.0, 0.1]]
    """
    pairs, rest = divmod(_pairs(head_dim, None), whole("axes", axes))
    if rest:
        raise ValueError(f"head_dim={head_dim} cannot be shared among axes={axes}; use a multiple of {2 * axes}")
    return Fixed(torch.block_diag(*[geometric(positive("theta", theta), pairs)[:, None]] * axes), head_dim, pairing)


def golden_gate(
    head_dim: int,
    *,
    heads: int,
    axes: int = 2,
    min_freq: float = 0.2,
    max_freq: float = 20.0,
    zero_fraction: float = 0.0,
    learnable: bool = False,
    pairing: str = "half",
) -> Rotary:
    """Golden Gate RoPE (Jerry Xiong, 2025): every pair of every head measures position along its own direction.

    Magnitudes rise geometrically from `min_freq` to `max_freq`, after `zero_fraction` of the pairs that stay at 0.
    Positions come from `grid(..., normalized=True)`. Learnable frequencies are float32, and start from these.

    >>> golden_gate(64, heads=12).frequencies.shape
    torch.Size([12, 32, 2])
    """
    pairs, heads = _pairs(head_dim, None), whole("heads", heads, 1, MOST_HEADS)
    low, high = positive("min_freq", min_freq), positive("max_freq", max_freq)
    if low > high:
        raise ValueError(f"min_freq={min_freq} is above max_freq={max_freq}; swap them")
    if zero_fraction != 0 and positive("zero_fraction", zero_fraction) > 1:
        raise ValueError(f"zero_fraction={zero_fraction} must be from 0 to 1")
    zeros = round(zero_fraction * pairs)
    rising = low * (high / low) ** torch.linspace(0, 1, pairs - zeros, dtype=torch.float64, device="cpu")
    magnitudes = torch.nn.functional.pad(rising, (zeros, 0))
    frequencies = magnitudes[:, None] * _directions(heads * pairs, whole("axes", axes)).view(heads, pairs, axes)
    if flag("learnable", learnable):
        encoding = Rotary(frequencies.float(), pairing=pairing, learnable=True).to(torch.get_default_device())
    else:
        encoding = Fixed(frequencies, head_dim, pairing)
    encoding.needs_real_positions = True
    return encoding


def concat(a: Rotary, b: Rotary) -> Rotary:
    """`a` turns the first channels by the first axes, and `b` the next channels by the next axes.

    Falcon Perception's encoding, for a checkpoint's `freqs_cis_golden`:

    >>> golden = torch.ones(16, 32, 2)
    >>> falcon = concat(rope(64, pairing="adjacent"), Rotary(golden, pairing="adjacent"))
    >>> falcon.head_dim, falcon.axes
    (128, 3)
    """
    for name, part in (("a", a), ("b", b)):
        if not isinstance(part, Rotary):
            raise TypeError(f"{name} is a {type(part).__name__}; pass a Rotary")
        if part.pairing != "adjacent":
            raise ValueError(f"{name} has pairing={part.pairing!r}; concat joins encodings with pairing='adjacent'")
        if part.needs_length:
            raise ValueError(f"{name} depends on the length; pass {name}.at_length(n)")
        if part.rotary_dim != part.head_dim:
            raise ValueError(f"{name} rotates {part.rotary_dim} of {part.head_dim} channels; concat needs all rotated")
    if (a.amplitude, a.score_scale) != (b.amplitude, b.score_scale):
        raise ValueError(
            f"a has amplitude {a.amplitude} and score_scale {a.score_scale}, b {b.amplitude} and {b.score_scale};"
            " make them equal"
        )
    if a.heads != b.heads and min(a.heads, b.heads) > 1:
        raise ValueError(f"a has frequencies for {a.heads} heads and b for {b.heads}; make them equal")
    return Concat(a, b)


def _pairs(head_dim: int, rotary_dim: int | None) -> int:
    name, width = ("head_dim", head_dim) if rotary_dim is None else ("rotary_dim", rotary_dim)
    if whole(name, width, 2, MOST_CHANNELS) % 2:
        raise ValueError(f"{name}={width} is odd; channels turn in pairs, so rotate an even number")
    return width // 2


def _scaling(scaling: Scaling | None) -> Scaling | None:
    if scaling is not None and not isinstance(scaling, Scaling):
        raise TypeError(f"scaling={scaling!r} must be one such as rw.YaRN(4, 8192); rw.from_config reads a config's")
    return scaling


def _allocate(pairs: int, sections: Sequence[int] | None, allocation: str | None) -> tuple[int, ...]:
    if allocation is not None:
        one_of("allocation", allocation, ("interleaved", "chunked"))
    if sections is None:
        if allocation == "chunked":
            raise ValueError("allocation='chunked' needs sections, the number of pairs for t, h and w")
        return tuple(k % 3 for k in range(pairs))
    if not isinstance(sections, Iterable):
        raise TypeError(f"sections={sections!r} must be three counts of pairs, for t, h and w")
    counts = [whole("sections", count, 0) for count in sections]
    if len(counts) != 3 or sum(counts) != pairs:
        raise ValueError(f"sections={sections} must be three counts, for t, h and w, that add up to the {pairs} pairs")
    if allocation is None:
        raise ValueError(
            f"sections={sections} needs allocation='chunked' (Qwen2-VL) or 'interleaved' (Qwen3-VL);"
            " a wrong guess would not show on text"
        )
    follows = deal(pairs, counts, allocation)
    if [follows.count(axis) for axis in range(3)] != counts:
        raise ValueError(f"sections={sections} cannot be interleaved; give h and w at most a third of the pairs each")
    return follows


def deal(pairs: int, counts: Sequence[int], allocation: str) -> tuple[int, ...]:
    """The axis of each pair by the published rules, whether or not that gives each axis its count."""
    if allocation == "chunked":
        return tuple(axis for axis, count in enumerate(counts) for _ in range(count))
    return tuple(k % 3 if k < 3 * counts[k % 3] else 0 for k in range(pairs))


def _directions(count: int, axes: int) -> Tensor:
    """Unit vectors `[count, axes]`, evenly spread however many of the first are taken."""
    index = torch.arange(count, dtype=torch.float64, device="cpu")
    if axes == 2:
        angle = index * (math.pi * (math.sqrt(5) - 1) / 2)
        return torch.stack((angle.sin(), angle.cos()), -1)  # the cosine goes with the column
    ratio = 2.0
    for _ in range(10):  # as published, and checkpoints depend on the unconverged digits
        ratio = (1 + ratio) ** (1 / (axes + 1))
    uniform = ((index[:, None] + 1) * ratio ** -torch.arange(1, axes + 1, dtype=torch.float64, device="cpu")).frac()
    return torch.nn.functional.normalize(torch.erfinv(2 * uniform - 1), dim=-1)

"""The sizes of a line model, and its two presets."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ropewalk._checks import flag, one_of, positive, whole
from ropewalk._hub import read_json

PATCH = 10  # pixels on a side
LONGEST_TEXT = 400  # characters in a line
_MOST_LAYERS, _MOST_COLUMNS, _WIDEST = 200, 256, 65_536
END = 0  # the token that opens and closes a line; characters count from 1


@dataclass(frozen=True, kw_only=True)
class Stack:
    """A run of transformer blocks."""

    layers: int
    width: int
    heads: int
    key_heads: int
    head_dim: int
    hidden: int
    theta: float

    def __post_init__(self) -> None:
        for name in ("layers", "width", "heads", "key_heads", "head_dim", "hidden"):
            whole(name, getattr(self, name), 1, _MOST_LAYERS if name == "layers" else _WIDEST)
        positive("theta", self.theta)
        if self.heads % self.key_heads:
            raise ValueError(f"heads={self.heads} must be a multiple of key_heads={self.key_heads}")


@dataclass(frozen=True, kw_only=True)
class Config:
    """
    Args:
        columns: patches across a line, which is scaled to that width.
        stem: channels of the three convolutional stages; without them, each patch is projected alone.
        merge: neighbouring patches of a row that make one token.
        positions: the decoder's, `"mrope"` or `"1d"`.
    """

    encoder: Stack
    decoder: Stack
    columns: int = 4
    stem: tuple[int, ...] = ()
    merge: int = 1
    cls: bool = False
    registers: int = 0
    positions: str = "mrope"

    def __post_init__(self) -> None:
        whole("registers", self.registers, 0, _WIDEST)
        one_of("positions", self.positions, ("mrope", "1d"))
        if whole("columns", self.columns, 1, _MOST_COLUMNS) % whole("merge", self.merge):
            raise ValueError(f"columns={self.columns} must be a multiple of merge={self.merge}")
        if len([whole("stem", channels, 1, _WIDEST) for channels in self.stem]) not in (0, 3):
            raise ValueError(f"stem={list(self.stem)} must list the channels of three stages, or be empty")
        flag("cls", self.cls)

    @property
    def line_width(self) -> int:
        return self.columns * PATCH

    @classmethod
    def named(cls, name: str) -> "Config":
        """A preset, or the sizes in a JSON file."""
        if name in PRESETS:
            return PRESETS[name]
        if not (path := Path(os.path.expanduser(name))).is_file():
            raise ValueError(f"{name!r} is neither a file nor one of the presets, {' and '.join(PRESETS)}")
        content = read_json(path)
        return cls.from_dict(content.get("sizes", content))  # a model's config.json will do

    @classmethod
    def from_dict(cls, sizes: Any) -> "Config":
        known = _keywords(cls, sizes, "the sizes", ("encoder", "decoder"))
        for part in ("encoder", "decoder"):
            known[part] = Stack(**_keywords(Stack, known[part], part, [each.name for each in fields(Stack)]))
        if not isinstance(stem := known.get("stem", ()), list | tuple):
            raise TypeError(f"stem={stem!r} must be a list of channels")
        known["stem"] = tuple(stem)
        return cls(**known)


def _keywords(kind: type, values: Any, name: str, needed: Any) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise TypeError(f"{name} must be a JSON object")
    allowed = [each.name for each in fields(kind)]
    if unknown := [key for key in values if key not in allowed]:
        raise ValueError(f"{unknown[0]!r} in {name} is unknown; use {', '.join(allowed)}")
    if missing := [key for key in needed if key not in values]:
        raise ValueError(f"{missing[0]!r} is missing from {name}")
    return dict(values)


PRESETS = {
    "small": Config(
        encoder=Stack(layers=2, width=192, heads=4, key_heads=4, head_dim=48, hidden=384, theta=100.0),
        decoder=Stack(layers=4, width=192, heads=4, key_heads=2, head_dim=64, hidden=256, theta=10_000.0),
        stem=(32, 96, 192),
        merge=2,
        cls=True,
    ),
    # 626M parameters with 10,000 characters. The decoder has the sizes of Qwen3-0.6B.
    "large": Config(
        encoder=Stack(layers=14, width=1024, heads=8, key_heads=8, head_dim=128, hidden=2688, theta=10_000.0),
        decoder=Stack(layers=28, width=1024, heads=16, key_heads=8, head_dim=128, hidden=3072, theta=1e6),
        columns=8,
        cls=True,
        registers=4,
    ),
}

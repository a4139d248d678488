"""Where a cache holds rotated keys, and keeping them at the queries' frequencies when a scaling changes those."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache

from ropewalk._errors import UnsupportedModel
from ropewalk.hf.patching.rotations import turns
from ropewalk.hf.patching.tables import Angles, Table
from ropewalk.hf.patching.trial import token_ids, undisturbed
from ropewalk.kernels import routing
from ropewalk.kernels.geometry import Turn
from ropewalk.rotary.encoding import Rotary


class CachedRotation(NamedTuple):
    """How one cache layer's `keys` or `values` (where latent attention keeps its rotated part) are turned."""

    member: str
    table: Table
    turn: Turn

    @property
    def rotary(self) -> Rotary:
        """The encoding, laid out on the cached tensor."""
        if self.table.follows_length:
            raise ValueError("this model's frequencies follow the length; fix them with rw.patch(model, length=n)")
        turn = self.turn
        return self.table.encoding(turn.head_dim, "adjacent" if turn.adjacent else "half", turn.offset, turn.inverse)


def find_cache(*values: Any) -> Any:
    return next((value for value in values if isinstance(value, Cache)), None)


def find_rotations(model: Any) -> list[CachedRotation | None]:
    """For each layer of a patched model's cache; None for one that positions do not reach.

    A lone token attends only to itself, so moving it changes nothing in the cache but the rotation.
    """
    decoder = model.get_decoder()
    tables = [table for module in decoder.modules() for table in getattr(module, "ropewalk_tables", {}).values()]
    step = min([100, *(table.scaling.original_length - 1 for table in tables if table.follows_length)])
    ids = token_ids(decoder, 1)
    try:
        with undisturbed(decoder):
            outputs = [decoder(input_ids=ids, position_ids=torch.full_like(ids, p), use_cache=True) for p in (0, step)]
        here, there = (getattr(find_cache(*output.values()) or Cache([]), "layers") for output in outputs)  # noqa: B009
    except Exception as error:
        raise UnsupportedModel(f"its decoder does not fill a plain cache from token ids alone ({error})") from error
    if any(each.is_meta for each in _tensors([vars(layer) for layer in here])):
        raise UnsupportedModel("it has no weights yet, so its cache cannot be probed")
    return [find_rotation(n, vars(a), vars(b), tables, step) for n, (a, b) in enumerate(zip(here, there, strict=True))]


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.is_floating_point():
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)


def find_rotation(
    layer: int, here: dict[str, Any], there: dict[str, Any], tables: list[Table], step: int
) -> CachedRotation | None:
    def close(a: Tensor, b: Tensor) -> bool:
        return bool((a.float() - b.float()).norm() <= (1e-5 + 2 * torch.finfo(b.dtype).eps) * b.float().norm())

    moved = [name for name in here if not all(map(close, _tensors(here[name]), _tensors(there[name])))]
    if not moved:
        return None
    if moved in (["keys"], ["values"]) and here[moved[0]].dim() == 4:
        before, after = here[moved[0]], there[moved[0]]
        fits = []
        for table in tables:
            for turn in turns(len(table.rungs), before.shape[-1], [None]):
                pairing = "adjacent" if turn.adjacent else "half"
                shifted = table.encoding(turn.head_dim, pairing, turn.offset, turn.inverse).shift(before, step)
                if close(shifted, after):
                    fits.append(((shifted - after).norm().item(), CachedRotation(moved[0], table, turn)))
                    break
        if fits:
            return min(fits, key=lambda fit: fit[0])[1]
    raise UnsupportedModel(
        f"the cached {' and '.join(moved)} of layer {layer} change with position by more than a turn"
    )


class _Held(NamedTuple):
    """What a cache remembers. Its keys stay in the regime of its first call, so no rounding piles up in them."""

    positions: Tensor
    regime: Tensor


class _Realigning:
    """A cache that takes and returns keys at this call's frequencies."""

    def __init__(self, cache: Any, angles: Any, rotations: list[CachedRotation | None]) -> None:
        self._cache, self._angles, self._rotations = cache, angles, rotations

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        rotation = self._rotations[layer]
        drift = rotation and rotation.table.follows_length and self._shared_drift(rotation.table.scaling, layer, keys)
        if not (rotation and drift):
            return self._cache.update(keys, values, layer, *args, **kwargs)
        (back, forth), which = drift, rotation.member == "values"
        pair = [keys, values]
        pair[which] = self._turn(pair[which], back, rotation.turn)
        pair = list(self._cache.update(*pair, layer, *args, **kwargs))
        # A sliding layer returns its last slots, and a static one its unused slots as well.
        slots = pair[which].shape[2]
        forth = nn.functional.pad(forth, (0, 0, 0, 0, 0, max(slots - forth.shape[1], 0)))[:, -slots:]
        pair[which] = self._turn(pair[which], forth, rotation.turn)
        return pair[0], pair[1]

    def _shared_drift(self, scaling: Any, layer: int, keys: Tensor) -> Any:
        past = int(self._cache.get_seq_length(layer))
        if (
            self._angles is None
        ):  # tables that were copied, as to another device, do not say which frequencies they have
            if past and past + keys.shape[2] > scaling.original_length:
                raise ValueError(
                    "the cached keys cannot follow this model's frequencies; use rw.patch(model, length=n)"
                )
            return None
        if "drift" not in self._angles.memo:
            self._angles.memo["drift"] = self._drift(past, keys)
        return self._angles.memo["drift"]

    def _turn(self, x: Tensor, table: Tensor, turn: Turn) -> Tensor:
        return routing.rotate([x], self._angles.laid_out(turn, table.to(x.device)), turn)[0]

    def _drift(self, past: int, like: Tensor) -> tuple[Tensor, Tensor] | None:
        """Tables from this call's regime to the cache's for the new keys, and back for all; None if they are one."""
        table, new, regime = self._angles.source, self._angles.positions, self._angles.regime
        # Not through __dict__, which torch 2.10 cannot compile.
        records = self._cache._ropewalk_held = getattr(self._cache, "_ropewalk_held", {})
        name = table.layer_type
        held = _recall(records.get(name), past, len(like), self._angles) if past else _Held(new[:, :0], regime)
        rows = max(len(new), len(held.positions))
        positions = torch.cat((held.positions.expand(rows, -1, -1), new.expand(rows, -1, -1)), 1)
        records[name] = _Held(positions, held.regime)
        if not past or (held.regime == regime).all():
            return None

        def between(start: Tensor, end: Tensor) -> Tensor:
            return torch.cat((end[..., :-1] - start[..., :-1], end[..., -1:] / start[..., -1:]), -1)

        back = table.in_regime(new, between(regime, held.regime), like)
        return back, table.in_regime(positions, between(held.regime, regime), like)


def _recall(held: _Held | None, past: int, rows: int, angles: Angles) -> _Held:
    first = angles.positions[:, :1]
    if held is not None and held.positions.shape[1] >= past and len(held.positions) in (1, rows):
        return _Held(held.positions[:, :past], held.regime)
    # Filled elsewhere, or its rows have been repeated or selected: the keys run up to the first new position.
    positions = first + torch.arange(-past, 0, device=first.device)[:, None]
    if held is None:
        return _Held(positions, angles.source.regime(first.amax((1, 2))))
    if (held.regime != held.regime[:1]).any():
        raise ValueError(
            "the cache's rows changed while they held keys at different frequencies; fix those with"
            " rw.patch(model, length=n), and fill it again"
        )
    return _Held(positions, held.regime[:1])


def realigning_forward(cls: Any) -> dict[str, Callable[..., Any]]:
    """The `forward` of an attention module that holds `ropewalk_cached`, the result of `find_rotations`."""
    stock = cls.forward

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        cache = find_cache(*given)
        if cache is None or not self.ropewalk_cached:
            return stock(self, *args, **kwargs)
        realigning = _Realigning(cache, find_angles(*given), self.ropewalk_cached)
        swapped = [realigning if value is cache else value for value in given]
        return stock(self, *swapped[: len(args)], **dict(zip(kwargs, swapped[len(args) :], strict=True)))

    return {"forward": forward}


def find_angles(*values: Any) -> Angles | None:
    for value in values:
        first = value[0] if isinstance(value, tuple) and value else value
        if isinstance(first, Tensor) and hasattr(first, "_ropewalk"):
            return first._ropewalk
    return None

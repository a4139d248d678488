"""Finds out what a rotary module computes by calling a copy of it, and explains that by the config."""

import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ropewalk._errors import UnsupportedModel
from ropewalk.hf.configs.scaling import UNSCALED, read_scaling, scaling_type
from ropewalk.hf.patching.tables import Form, Key, Table, ladder
from ropewalk.kernels.reference import split_pairs
from ropewalk.rotary.scalings import Scaling, YaRN

_ROWS, _TOKENS = 5, 7  # sizes that no count of axes has


class Finding(NamedTuple):
    tables: dict[Key, Table]
    faults: list[str]  # of the stock module, which the tables do not share
    ignored: list[str]  # settings that the module was built without, and its weights may have been trained without


class _Call(NamedTuple):
    """One way to pass positions."""

    axes: int
    axes_first: bool = False
    rows: int = _ROWS  # 0 for no such dimension

    def shape(self, positions: Tensor) -> Tensor:
        """From `[rows, tokens, axes]`."""
        if self.axes_first:
            return positions.permute(2, 0, 1)
        return positions[..., 0] if self.axes == 1 else positions if self.rows else positions[0]

    def key(self, layer_type: str | None) -> Key:
        return layer_type, None if self.axes_first or self.axes == 1 else (3 if self.rows else 2, self.axes)


# Within a group the module is told the number of axes, so it may take several.
_CALLS = (
    [_Call(3, True)],
    [_Call(2, True)],
    [_Call(4, True)],
    [_Call(2), _Call(3)],
    [_Call(2, rows=0), _Call(3, rows=0)],
    [_Call(1)],
)


def may_give_tables(module: nn.Module) -> bool:
    """Whether it holds only constants, and could take hidden states and positions."""
    if next(module.children(), None) is not None or list(module.parameters()) or not list(module.buffers()):
        return False
    return len(inspect.signature(type(module).forward).parameters) in (3, 4)


def probe(module: nn.Module, config: Any) -> Finding | None:
    """None for a module that gives no cosines and sines; UnsupportedModel for one that the config does not explain."""
    subject, rounded = _pristine(module, config)
    finding = Finding({}, ["a cast had rounded the frequencies; they are now the config's"] * rounded, [])
    blocks = getattr(config, "rope_parameters", None) or {}
    typed = len(inspect.signature(type(module).forward).parameters) == 4
    layer_types = [name for name, block in blocks.items() if isinstance(block, dict)] if typed else []
    for layer_type in layer_types or [None]:

        def stock(positions: Tensor, dtype: torch.dtype = torch.float32, layer_type: Any = layer_type) -> Any:
            return type(subject).forward(
                subject, torch.zeros(1, dtype=dtype), positions, *[layer_type] * bool(layer_type)
            )

        for calls in _CALLS:
            measured = {call: found for call in calls if (found := _measure(stock, call))}
            for call, found in measured.items():
                block = blocks[layer_type] if layer_type else blocks
                table = _explain(found, call, block, subject, config, finding.faults)
                _verify(stock, call, table, config, finding.faults)
                finding.ignored.extend(_ignored(table.exact, block, module, config))
                finding.tables[call.key(layer_type)] = replace(table.exact, layer_type=layer_type)
            if measured:
                break
    return finding if finding.tables else None


def _pristine(module: nn.Module, config: Any) -> tuple[nn.Module, bool]:
    """A copy on the CPU with the buffers as they were before any cast, and whether one had rounded them."""
    subject, rounded = copy.deepcopy(module, {id(config): config}), False
    try:
        fresh = dict(type(module)(config).named_buffers())
    except Exception:  # a constructor that wants more
        fresh = {}
    for name, buffer in list(subject.named_buffers(remove_duplicate=False)):
        true = fresh.get(name)
        # Frequencies that came with the checkpoint are the model's own, rounded or not.
        saved = name in module.state_dict() and buffer.dtype is torch.float32
        if true is not None and buffer.is_meta:
            buffer = true
        elif true is not None and not saved and _is_rounded(buffer.cpu().float(), true):
            buffer, rounded = true, True
        setattr(subject, name, buffer.cpu().float() if buffer.is_floating_point() else buffer.cpu())
    return subject, rounded


def _is_rounded(buffer: Tensor, true: Tensor) -> bool:
    casts = (true.bfloat16(), true.half(), true.half().bfloat16(), true.bfloat16().half())
    return not torch.equal(buffer, true) and any(torch.equal(buffer, cast.float()) for cast in casts)


class _Measured(NamedTuple):
    frequencies: Tensor  # [axes, pairs]
    form: Form


def _measure(stock: Callable[..., Any], call: _Call) -> _Measured | None:
    """Token a is one step along axis a, so that its angles are the frequencies; the last token is at the origin."""
    positions = call.shape(torch.eye(_TOKENS, call.axes, dtype=torch.int64).repeat(_ROWS, 1, 1))
    try:
        given, in_float64 = stock(positions), stock(positions, torch.float64)
        paired = isinstance(given, tuple)
        (cos, sin), dtype = (given, in_float64[0].dtype) if paired else ((given.real, given.imag), given.dtype)
    except Exception:  # not how this module is called
        return None
    if cos.shape[:-1] not in ([(_ROWS, _TOKENS)] if call.rows else [(_TOKENS,), (1, _TOKENS)]):
        return None
    rank = cos.dim()
    cos, sin = (each.double().reshape(-1, _TOKENS, each.shape[-1])[0] for each in (cos, sin))
    sine_first = not cos[-1].any()
    cos, sin = (sin, cos) if sine_first else (cos, sin)
    if sin[-1].any() or not cos[-1].all():
        return None
    frequencies, columns = torch.atan2(sin, cos)[: call.axes], "single" if paired else "complex"
    for pairing in ("half", "adjacent") if paired and cos.shape[-1] % 2 == 0 else ():
        if torch.allclose(*split_pairs(frequencies, pairing == "adjacent"), rtol=1e-6, atol=0):
            frequencies, columns = split_pairs(frequencies, pairing == "adjacent")[0], pairing
            break
    return _Measured(frequencies, Form(columns, sine_first, None if dtype is torch.float64 else dtype, rank))


class _Explained(NamedTuple):
    stock: Table
    exact: Table


def _explain(
    measured: _Measured, call: _Call, block: dict[str, Any], module: Any, config: Any, faults: list[str]
) -> _Explained:
    theta = block.get("rope_theta") or getattr(config, "rope_theta", None) or 10_000.0
    settings = config.to_dict() | {"max_position_embeddings": getattr(config, "max_position_embeddings", None)}
    try:
        scaling = read_scaling(block, settings)
    except ValueError as error:
        raise UnsupportedModel(str(error)) from None
    magnitudes, axis_of_pair = measured.frequencies.max(0)
    for as_stock, exact in _readings(scaling, module):
        for size in [len(magnitudes) // share for share in (8, 6, 4, 3, 2, 1) if len(magnitudes) % share == 0]:
            if rungs := _find_rungs(magnitudes, theta, as_stock, size):
                if as_stock != exact:
                    faults.append("transformers ignores this config's `truncate`; the frequencies now follow it")
                axes = tuple(axis_of_pair.tolist())
                table = Table(theta, as_stock, size, rungs, axes, call.axes, call.axes_first, measured.form)
                return _Explained(table, replace(table, scaling=exact))
    raise UnsupportedModel(f"its frequencies are not those of its config (base {theta:g}, scaling {scaling})")


def _ignored(table: Table, block: dict[str, Any], module: nn.Module, config: Any) -> Iterator[str]:
    name, kind = type(module).__name__, scaling_type(block)
    if table.scaling is None and kind not in UNSCALED:
        yield f"{name} was built without the config's {kind} scaling, and stays so"
    narrowed = (block.get("partial_rotary_factor") or 1) < 1 and kind != "proportional"
    if narrowed and 2 * len(table.rungs) == config.to_dict().get("head_dim"):
        yield f"{name} rotates whole heads despite the config's partial_rotary_factor, and still does"


def _readings(scaling: Scaling | None, module: Any) -> Iterator[tuple[Scaling | None, Scaling | None]]:
    """The scalings that the stock module may have, each with the one that it should have."""
    # A model with a scaled and an unscaled module builds both from one config.
    if getattr(module, "rope_type", None) == "default" and scaling is not None:
        yield None, None
    yield scaling, scaling
    if isinstance(scaling, YaRN) and not scaling.truncate:
        yield replace(scaling, truncate=True), scaling


def _find_rungs(magnitudes: Tensor, theta: float, scaling: Scaling | None, size: int) -> tuple[int, ...] | None:
    try:
        steps = ladder(theta, scaling, size)[0]
    except ValueError:  # LongRoPE's factors fit one size
        return None
    for rungs in (torch.arange(len(magnitudes)) % size, (magnitudes[:, None] - steps).abs().argmin(1)):
        if torch.allclose(magnitudes, steps[rungs], rtol=2e-5, atol=0):
            return tuple(rungs.tolist())
    return None


def _verify(stock: Callable[..., Any], call: _Call, table: _Explained, config: Any, faults: list[str]) -> None:
    def agrees(length: int) -> bool:
        positions = torch.randint(length, (_ROWS, _TOKENS, call.axes), generator=torch.Generator().manual_seed(0))
        positions[:, 0] = length - 1
        given = call.shape(positions)
        ours, theirs = table.stock(torch.zeros(1), given), stock(given)
        pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
        return all(a.shape == b.shape and (a - b).abs().max() < 1e-4 + 1e-6 * length for a, b in pairs)

    original = getattr(table.stock.scaling, "original_length", None)
    if not agrees(min(512, original or getattr(config, "max_position_embeddings", None) or 16)):
        raise UnsupportedModel("its tables are not the cosines and sines of position times frequency")
    if original and table.stock.follows_length and not agrees(2 * original):
        if config.model_type != "phimoe":
            raise UnsupportedModel("past the original length, its frequencies are not those of its config")
        faults.append("transformers never uses this model's `long_factor`; past the original length it now applies")

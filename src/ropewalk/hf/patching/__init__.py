"""`patch` and `unpatch`: one model instance onto exact tables and the kernel, and back."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ropewalk._checks import whole
from ropewalk._errors import UnsupportedModel
from ropewalk.hf import alibi
from ropewalk.hf.patching import deltas, rotary_parts, trial
from ropewalk.hf.patching.changes import Changes, is_changed, undo_all
from ropewalk.hf.patching.report import Report
from ropewalk.hf.patching.tables import Table

__all__ = ["Report", "patch", "unpatch"]


def patch(model: nn.Module, *, length: int | None = None) -> Report:
    """Give this instance of a transformers model float64 angles and the fused kernel, or windowed ALiBi attention.

    Each part is probed with numbers, and the whole is compared with the stock model on a few tokens.

    Args:
        length: the final length of the requests to come, which fixes the frequencies of dynamic NTK and LongRoPE.
            Other encodings are the same at every length.

    Returns:
        What was patched, and what was left and why. A model that is patched already returns its report.

    Raises:
        UnsupportedModel: when nothing can be patched or the results would change. The model is then as it was.
    """
    root, length = outermost(model), None if length is None else whole("length", length)
    # A head on a patched body shares its report.
    report: Report | None = vars(root).get("_ropewalk_report") or vars(root.base_model).get("_ropewalk_report")
    if report is None:
        if any(map(is_changed, root.modules())):
            raise ValueError(f"model is a {type(root).__name__} that is patched in part; unpatch it first")
        with Changes() as changes:
            report = _patch(root, length is not None, changes)
    if length is not None:
        _fix_length(root, length)
        report.length = length
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch` and `extend`, to the bit. A stock model is left as it is."""
    undo_all(outermost(model))


def outermost(model: Any) -> Any:
    """The outermost transformers model, within any wrapper of PEFT's or PyTorch's."""
    if isinstance(model, PreTrainedModel):
        return model
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a loaded transformers model")
    found = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not found:
        raise UnsupportedModel(f"{type(model).__name__} holds no transformers model; use rw.rope in your own code")
    if set(found) - set(found[0].modules()):
        raise ValueError(f"model is a {type(model).__name__} that holds several transformers models; pass each alone")
    return found[0]


def _patch(model: Any, length_is_fixed: bool, changes: Changes) -> Report:
    report = Report()
    found = {} if alibi.uses_alibi(model) else rotary_parts.find_tables(model, report)  # Falcon has both, and uses one
    tables = [table for finding in found.values() for table in finding.tables.values()]
    # Under the original length, where stock's dynamic scalings forget earlier calls.
    tokens = min([16, *(getattr(table.scaling, "original_length", 17) - 1 for table in tables)])
    # Where stock has a known fault, the baseline is the model with that one part put right.
    faulty = {module: finding for module, finding in found.items() if finding.faults}
    rotary_parts.install_tables(faulty, changes, report)
    alibi.correct(model, changes, report)
    before = _baseline(model, tokens)

    rotary_parts.install_tables({m: each for m, each in found.items() if m not in faulty}, changes, report)
    callers = rotary_parts.install_rotations(model, changes, report) if found else []
    alibi.install(model, changes, report)
    if not report.patched:
        reasons = "".join(f"; {part}: {why}" for part, why in report.left.items())
        raise UnsupportedModel(f"{type(model).__name__} has no rotary or ALiBi positions that can be patched{reasons}")
    deltas.install(model, changes, report)
    if not length_is_fixed and any(table.follows_length for table in tables):
        rotary_parts.keep_caches_aligned(model, callers, changes, report)
    if before is not None:
        report.difference = _difference(model, before, tokens)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            changes.set(module, "_ropewalk_report", report)
    return report


def _baseline(model: Any, tokens: int) -> Tensor | None:
    try:
        return trial.run(model, tokens)
    except Exception:  # it needs images or sound, or has no weights yet
        return None


def _difference(model: Any, before: Tensor, tokens: int) -> float:
    difference = trial.difference(before, trial.run(model, tokens))
    if not difference <= trial.tolerance(model):
        raise UnsupportedModel(
            f"patching would move {type(model).__name__}'s outputs by {difference:.2g} of their size"
        )
    return difference


def _fix_length(model: Any, length: int) -> None:
    for module in model.modules():
        vars(module).get("ropewalk_cached", []).clear()
        tables: dict[Any, Table] = vars(module).get("ropewalk_tables", {})
        for key, table in tables.items():
            if table.scaling is not None and table.scaling.depends_on_length:
                tables[key] = replace(table, length=length)

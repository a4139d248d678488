"""Walks a model: replaces the rotary modules that it can explain, then the functions that apply their tables."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from ropewalk._errors import UnsupportedModel
from ropewalk.hf.patching import cached_keys, rebinding, rotations, table_probe
from ropewalk.hf.patching.changes import Changes
from ropewalk.hf.patching.report import Report
from ropewalk.hf.patching.table_probe import Finding
from ropewalk.hf.patching.tables import Table, exact_forward

# Names only choose what the report mentions as left; numbers alone decide what is patched.
_SOUNDS_ROTARY = re.compile(r"Rotary|Ro[pP][eE]\w*Embedding|apply_\w*(rotary|rope)|rotate_queries")


def find_tables(model: nn.Module, report: Report) -> dict[nn.Module, Finding]:
    found = {}

    def visit(module: nn.Module, config: Any) -> None:
        config, name = vars(module).get("config", config), type(module).__name__
        try:
            if table_probe.may_give_tables(module) and (finding := table_probe.probe(module, config)):
                found[module] = finding
            elif _SOUNDS_ROTARY.search(name):
                learned = next(module.parameters(), None) is not None
                report.left[name] = "it has learned weights" if learned else "it makes no tables from token positions"
        except UnsupportedModel as reason:
            report.left[name] = str(reason)
        for child in module.children():
            visit(child, config)

    with torch.device("cpu"), torch.no_grad():
        visit(model, None)
    return found


def install_tables(found: Mapping[nn.Module, Finding], changes: Changes, report: Report) -> None:
    for module, finding in found.items():
        tables = dict(finding.tables)
        changes.set(module, "ropewalk_tables", tables)
        changes.override(module, exact_forward)
        described = {layer_type: table for (layer_type, _), table in reversed(tables.items())}
        lines = [f"{table} in {layer_type}" if layer_type else str(table) for layer_type, table in described.items()]
        report.patched[type(module).__name__] = "; ".join(lines)
        for note in (*finding.faults, *finding.ignored):
            report.note(note)


def install_rotations(model: nn.Module, changes: Changes, report: Report) -> list[nn.Module]:
    """Return the modules that now call the kernel."""
    globals_used, callers = cache(rebinding.globals_used), []

    @cache
    def methods_for(cls: Any, holders: tuple[nn.Module, ...]) -> Callable[[Any], dict[str, Any]] | None:
        methods = {}
        for method, functions in globals_used(cls).items():
            found = {name: recognised(name, function, holders) for name, function in functions.items()}
            if replacements := {name: each for name, each in found.items() if each}:
                methods[method] = replacements
        return partial(_rebound_methods, methods) if methods else None

    @cache
    def recognised(name: str, function: Any, holders: tuple[nn.Module, ...]) -> Any:
        if not _is_model_code(function):
            return None
        for holder in holders:
            tables: dict[Any, Table] = vars(holder)["ropewalk_tables"]
            for key, table in tables.items():
                if found := rotations.recognise(function, table):
                    # A table in the function's own pairing saves a copy in each forward pass.
                    pairing = "adjacent" if found.rule.turn.adjacent else "half"
                    tables.update({k: replace(each, pairing=pairing) for k, each in tables.items()})
                    report.patched[name] = f"on the kernel, {found.rule}"
                    changes.set(holder, "ropewalk_rotation", vars(holder).get("ropewalk_rotation", (key, found)))
                    return found
        if _SOUNDS_ROTARY.search(name):
            label = f"{name} (elsewhere)" if name in report.patched else name
            report.left[label] = "it does not turn pairs of channels by a table that was patched"
        return None

    def visit(module: nn.Module, holders: tuple[nn.Module, ...]) -> None:
        # The tables that reach a module are those of its nearest ancestor that has any.
        holders = tuple(each for each in module.modules() if "ropewalk_tables" in vars(each)) or holders
        cls: Any = type(module)
        if methods := methods_for(cls, holders):
            changes.override(module, methods)
            callers.append(module)
        for child in module.children():
            visit(child, holders)

    visit(model, ())
    return callers


def _rebound_methods(methods: dict[str, dict[str, rotations.Recognised]], cls: Any) -> dict[str, Any]:
    return {
        method: rebinding.rebound(getattr(cls, method), {name: each.stand_in for name, each in found.items()})
        for method, found in methods.items()
    }


def _is_model_code(function: Any) -> bool:
    """Only a model's own helpers are probed: a library's may log, load or draw random numbers."""
    home = getattr(function, "__module__", None) or ""
    return home.startswith("transformers.models.") or not home.startswith(("torch.", "transformers."))


def keep_caches_aligned(model: nn.Module, callers: list[nn.Module], changes: Changes, report: Report) -> None:
    """For scalings that follow the length."""
    remedy = "pass length=n to fix this model's frequencies, which otherwise change beneath its cache"
    try:
        cached = cached_keys.find_rotations(model)
    except UnsupportedModel as reason:
        raise UnsupportedModel(f"{reason}; {remedy}") from reason
    own_tables = any("ropewalk_tables" in vars(each) for caller in callers for each in caller.modules())
    if any(cached) and (own_tables or not callers):
        raise UnsupportedModel(f"its attention keeps the tables to itself; {remedy}")
    for caller in callers if any(cached) else ():
        changes.set(caller, "ropewalk_cached", cached)
        changes.override(caller, cached_keys.realigning_forward)
    report.note(
        "each row's frequencies follow its own length, whatever ran before, and cached keys are turned to match;"
        " patch(model, length=n) fixes them instead, which is quicker and equals one pass over the whole text"
    )

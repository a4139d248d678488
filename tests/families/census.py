"""`python -m tests.families.census [FAMILY ...]`: patch a tiny model of each family, and compare it with stock."""

import collections
import contextlib
import copy
import pickle
import re
import sys
import warnings
from dataclasses import replace
from typing import NamedTuple

import torch
import transformers

import ropewalk as rw

from . import build, rotary_families

TOLERANCE = 2e-4  # of the largest output; rounding reaches 6e-5, and a missing rotation 3e-2
_STOCK_ROTATION = re.compile(r"_?apply_\w*(rotary|rope)|vision_apply_rotary|rotate_queries")


class Result(NamedTuple):
    report: object
    kernel_calls: int
    stock_calls: int
    generated: bool


@contextlib.contextmanager
def counting():
    """Count rotations as the interpreter sees them, whatever the report claims."""
    counts = collections.Counter()

    def watch(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_name == "rotate" and code.co_filename.endswith("routing.py"):
            counts["kernel"] += 1
        elif event == "call" and _STOCK_ROTATION.match(code.co_name):
            counts["stock"] += 1

    sys.setprofile(watch)
    try:
        yield counts
    finally:
        sys.setprofile(None)


def generate(case):
    torch.manual_seed(0)
    with torch.no_grad():
        return tensors(case.model.generate(**copy.deepcopy(case.inputs), max_new_tokens=4))


def tensors(value):
    if torch.is_tensor(value):
        return [value]
    values = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for each in values for tensor in tensors(each)]


def assert_same(got, expected):
    assert got.shape == expected.shape
    if expected.is_floating_point():
        finite = expected.isfinite() & (expected.abs() < 1e20)
        assert (got - expected)[finite].abs().max() <= TOLERANCE * expected[finite].abs().max()
    else:
        assert torch.equal(got, expected)


def _pickles(model):
    try:
        return bool(pickle.dumps(model))
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return False


def examine(family):
    """Raises UnsupportedModel if `patch` declines, and AssertionError if it changes a result."""
    case = build(family)
    output, generated = case.output(), generate(case) if case.generates else []
    pickles, report = _pickles(case.model), rw.patch(case.model)
    assert_same(case.output(), output)
    with counting() as counts:  # in a second pass, as the first probes the stock functions
        case.output()
    for got, expected in zip(generate(case) if case.generates else [], generated, strict=True):
        assert_same(got, expected)
    if pickles:  # as for another process
        case = replace(case, model=pickle.loads(pickle.dumps(case.model)))
        assert_same(case.output(), output)
    rw.unpatch(case.model)
    assert torch.equal(case.output(), output)
    return Result(report, counts["kernel"], counts["stock"], bool(generated))


def main(families):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    totals = collections.Counter()
    for family in families:
        try:
            result = examine(family)
            state = "tables only" if not result.kernel_calls else "in part" if result.stock_calls else "whole"
            totals["generation compared"] += result.generated and bool(result.kernel_calls)
            detail = f"{result.kernel_calls} kernel and {result.stock_calls} stock calls; {result.report.left or ''}"
        except rw.UnsupportedModel as reason:
            state, detail = "declined", reason
        except Exception as error:
            state, detail = "FAILED", repr(error)
        totals[state] += 1
        print(f"{family}: {state}" + (f": {detail}" if state != "whole" else ""), flush=True)
    print(f"transformers {transformers.__version__}, {len(families)} families: {dict(totals)}")
    return totals["FAILED"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or rotary_families()))

"""Stands in for a model's rotation function, once numbers have shown what that does with such arguments."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ropewalk._torch_private import version
from ropewalk.hf.patching.tables import Angles, Form, Table
from ropewalk.kernels import geometry, reference, routing
from ropewalk.kernels.geometry import Turn

_SIDE = 4  # tokens and heads of a probe: equal, so that one call serves for either order
_MOST_SHAPES = 256


class Rule(NamedTuple):
    """What a function does, in the kernel's terms."""

    turn: Turn
    unweaves: bool  # whether it reads adjacent pairs and writes halves, as DeepSeek's does
    dtypes: tuple[torch.dtype, ...]  # of the results

    def reference(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """In plain PyTorch, from `[batch, tokens, pairs]`."""
        table = reference.join_pairs(cos, sin, self.turn.adjacent).unsqueeze(2)
        return reference.rotate(x[..., _unwoven(x)] if self.unweaves else x, table, self.turn)

    def __str__(self) -> str:
        pairs = (
            "adjacent pairs written as halves"
            if self.unweaves
            else ("half", "adjacent")[self.turn.adjacent] + " pairing"
        )
        return pairs + ", opposite sign" * self.turn.inverse


class Question(NamedTuple):
    """All of a call that a rule may depend on."""

    form: Form
    pairs: int
    batched: bool
    table_dtype: torch.dtype
    tensors: tuple[tuple[int, int, torch.dtype] | None, ...]  # rank, width and dtype
    options: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()


def turns(pairs: int, width: int, token_dims: Sequence[int | None]) -> Iterator[Turn]:
    """The rotations that models have: of the first or the last channels, in either pairing and direction."""
    offsets = dict.fromkeys((0, width - 2 * pairs)) if width >= 2 * pairs else ()
    for inverse, offset, adjacent, token_dim in product((False, True), offsets, (False, True), token_dims):
        yield Turn(adjacent, offset, width, token_dim, inverse)


def _unwoven(x: Tensor) -> Tensor:
    """The even channels' indices, then the odd ones'."""
    return torch.arange(x.shape[-1], device=x.device).view(-1, 2).T.flatten()


def find_rule(function: Callable[..., Any], question: Question) -> Rule | None:
    """Call `function` on random tensors, and look for the turn that gives the same."""
    generator, pairs = torch.Generator().manual_seed(0), question.pairs

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    angles = 3 * random(1 + question.batched, _SIDE, pairs)
    cos, sin = 1.25 * angles.cos(), 1.25 * angles.sin()
    given = [kind and random(*(2, _SIDE, _SIDE, kind[1])[-kind[0] :]) for kind in question.tensors]

    def call(dtypes: Sequence[Any], table_dtype: torch.dtype) -> list[Tensor]:
        tables = question.form.arrange(torch.stack((cos, sin)), table_dtype)
        tensors = [x if x is None else x.to(dtype, copy=True) for x, dtype in zip(given, dtypes, strict=True)]
        tables = tables if isinstance(tables, tuple) else (tables,)
        result = function(*tensors, *tables, *question.options, **dict(question.keywords))
        return list(result) if isinstance(result, tuple) and len(result) > 1 else [result]

    inputs = [x for x in given if x is not None]
    try:
        results = call([torch.float32] * len(given), torch.float32)
        dtypes = tuple(x.dtype for x in call([kind and kind[2] for kind in question.tensors], question.table_dtype))
        if [x.shape for x in results] != [x.shape for x in inputs] or len({x.shape for x in inputs}) != 1:
            return None
    except Exception:  # not a function of such arguments
        return None
    if inputs[0].dim() not in (3, 4) or (inputs[0].dim() == 3 and question.batched):
        return None
    for unweaves, turn in product((False, True), turns(pairs, inputs[0].shape[-1], (-2, -3))):
        rule = Rule(turn, unweaves, dtypes)
        if all(
            torch.allclose(rule.reference(x, cos, sin), result.float(), atol=1e-5)
            for x, result in zip(inputs, results, strict=True)
        ):
            return rule
    return None


def _parameters(function: Any) -> list[inspect.Parameter]:
    # With the `kernels` package installed, transformers wraps the function in a module.
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    return [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


class Recognised:
    """A function that turns `tensors` tensors of this `rank` in a call, and its stand-in."""

    def __init__(self, stock: Any, form: Form, tensors: int, rank: int, rule: Rule) -> None:
        self.stock, self.form, self.tensors, self.rank, self.rule = stock, form, tensors, rank, rule
        self.stand_in = _stand_in(stock, tensors, form)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recognised, (self.stock, self.form, self.tensors, self.rank, self.rule)


def recognise(function: Any, table: Table) -> Recognised | None:
    """None unless `function` turns tensors by this table's cosines and sines."""
    parameters, pairs, paired = _parameters(function), len(table.rungs), table.form.columns != "complex"
    required = sum(each.default is each.empty for each in parameters)
    for count, rank in product((2, 1), (4, 3)):
        if required <= count + 1 + paired <= len(parameters):
            kinds = ((rank, 2 * pairs, torch.float32),) * count
            if rule := find_rule(function, Question(table.form, pairs, False, torch.float32, kinds)):
                return Recognised(function, table.form, count, rank, rule)
    return None


def _stand_in(stock: Any, count: int, form: Form) -> Callable[..., Any]:
    """A function like `stock`, which takes `count` tensors and then its tables. What is no turn goes to `stock`."""
    paired = form.columns != "complex"
    arity = count + 1 + paired
    names = [each.name for each in _parameters(stock)[:arity]]
    rules: dict[Question, Rule | None] = {}

    fitting: dict[tuple[Any, ...], Any] = {}  # a rotation and its turn, by exact shapes, which decoding repeats

    def rule_for(given: Sequence[Any], keywords: dict[str, Any], angles: Angles) -> Rule | None:
        kinds = tuple(None if x is None else (x.dim(), x.shape[-1], x.dtype) for x in given[:count])
        about_table = (angles.form, angles.table.shape[3] // 2, len(angles.table) > 1, given[count].dtype)
        question = Question(*about_table, kinds, tuple(given[arity:]), tuple(keywords.items()))
        if question not in rules:
            rules[question] = find_rule(stock, question)
        rule = rules[question]
        return rule if rule and _fits(rule, [x for x in given[:count] if x is not None], angles.table) else None

    def prepare(key: Any, given: Sequence[Any], keywords: dict[str, Any], angles: Angles) -> Any:
        if not routing.is_eager(angles.table):  # or a probe's numbers would be traced
            return None
        key = (key, angles.form, angles.table.shape, given[count].dtype, angles.table.device, given[0].device)
        found = fitting.get(key, False)
        if found is False:
            if not all(isinstance(each, int | float | str | None) for each in (*given[arity:], *keywords.values())):
                return None
            if len(fitting) >= _MOST_SHAPES:
                fitting.clear()
            rule = rule_for(given, keywords, angles)
            found = fitting[key] = rule and (_rotation(rule, given), rule.turn)
        return found and (found[0], angles.laid_out(found[1]), found[1])

    def rotate(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():  # the compiler fuses the model's own formula with its neighbours
            return stock(*args, **kwargs)
        given, keywords = args, kwargs
        if len(args) < arity:
            keywords = dict(kwargs)
            given = (*args, *[keywords.pop(name, None) for name in names[len(args) :]])
        first = given[count]
        angles = getattr(first, "_ropewalk", None)
        # Cosines and sines are views of one tensor, so a write to either changes the version.
        if angles is None or (paired and given[count + 1] is not angles.partner) or version(first):
            angles = _adopt(form, given[count:arity])
            if angles is None:
                return stock(*args, **kwargs)
        q, k = given[0], given[count - 1]
        tensors: tuple[Tensor, ...] = (q, k)
        if count == 1 or k is None:
            tensors, k = (q,), q
        key: tuple[Any, ...] = (rotate, len(tensors), q.shape, q.dtype, k.shape, k.dtype)
        if keywords or len(given) > arity:
            key += (*given[arity:], *keywords.items())
        prepared = angles.memo.get(key, False)
        if prepared is False:
            prepared = angles.memo[key] = prepare(key, given, keywords, angles)
        if prepared is None:
            return stock(*args, **kwargs)
        rotation, table, turn = prepared
        outputs = rotation(tensors, table, turn)
        return outputs if len(outputs) > 1 else outputs[0]

    return rotate


def _adopt(form: Form, tables: Sequence[Any]) -> Angles | None:
    """Angles from tables that the model has reordered, moved or written to since they were made."""
    first = tables[0]
    if not routing.is_eager(*tables) or any(each.requires_grad or each.shape != first.shape for each in tables):
        return None
    # Reading them waits for the device, which one token does not repay and a CUDA graph forbids.
    if first.dim() not in (2, 3) or first.shape[-2] < 2 or (first.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    if (read := form.read(*tables)) is None:
        return None
    table = reference.join_pairs(*read, False).to(geometry.table_dtype(read[0].dtype))
    form = form._replace(dtype=first.dtype if first.is_complex() else None, rank=first.dim())
    return Angles(table.view(-1, table.shape[-2], 1, table.shape[-1]), False, form)


def _fits(rule: Rule, tensors: Sequence[Tensor], table: Tensor) -> bool:
    try:
        for x in tensors:
            geometry.check([x], table, rule.turn)
    except (TypeError, ValueError):  # such as tokens that have no position, or tables that broadcast
        return False
    return all(geometry.table_dtype(dtype) == table.dtype for dtype in rule.dtypes)


def _rotation(rule: Rule, given: Sequence[Any]) -> Callable[..., tuple[Tensor, ...]]:
    if not rule.unweaves and rule.dtypes[0] is rule.dtypes[-1] is given[0].dtype is given[len(rule.dtypes) - 1].dtype:
        return routing.rotate
    with torch.inference_mode(False):  # they are kept, and may yet serve in training
        orders = [_unwoven(x).expand(x.shape) for x in given[: len(rule.dtypes)] if rule.unweaves]
    dtypes = rule.dtypes if [x.dtype for x in given[: len(rule.dtypes)]] != list(rule.dtypes) else ()

    def convert_and_rotate(tensors: Sequence[Tensor], table: Tensor, turn: Turn) -> tuple[Tensor, ...]:
        if orders:  # gather is three times as quick as slicing and joining
            tensors = [x.gather(-1, each) for x, each in zip(tensors, orders, strict=True)]
        if dtypes:
            tensors = [x.to(dtype) for x, dtype in zip(tensors, dtypes, strict=True)]
        if rule.dtypes[0] is rule.dtypes[-1]:
            return routing.rotate(tensors, table, turn)
        return tuple(routing.rotate([x], table, turn)[0] for x in tensors)

    return convert_and_rotate

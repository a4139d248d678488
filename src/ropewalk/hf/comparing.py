"""A stock model beside its patched twin: what each writes, how exact each is, and how long each takes."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from ropewalk._timing import compare
from ropewalk.hf.patching import patch, trial
from ropewalk.hf.patching.tables import Table

NEAR, FAR = 0, 1_000_000


class Row(NamedTuple):
    measure: str
    stock: float | None  # None where there is no such figure
    patched: float
    seconds: bool = False


class Comparison:
    def __init__(self, model: Any) -> None:
        self.stock = model
        self.patched = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        self.report = patch(self.patched)
        self.takes_tokens = self.report.difference is not None

    def texts(self, tokenizer: Any, prompt: str, tokens: int) -> list[str]:
        """The stock model's greedy answer and the patched one's; nothing for a model that writes no text."""
        writes = self.takes_tokens and self.stock.can_generate() and self.stock.main_input_name == "input_ids"
        if tokenizer is None or not writes or "text" not in self.stock.output_modalities:
            return []
        if tokenizer.chat_template:
            inputs = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
        ids = inputs["input_ids"].to(self.stock.device)
        trial.check_ids(self.stock, ids)
        start = 0 if self.stock.config.is_encoder_decoder else ids.shape[1]
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": tokens, "do_sample": False}
        written = (model.generate(input_ids=ids, **options)[0, start:] for model in (self.stock, self.patched))
        return [tokenizer.decode(each, skip_special_tokens=True) for each in written]

    def rows(self, tokens: int) -> Iterator[Row]:
        config = self.stock.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        tokens = min(tokens, max(limit // 2, 1)) if limit else tokens
        with torch.no_grad():
            if self.takes_tokens:
                before, after = (trial.run(model, tokens).float() for model in (self.stock, self.patched))
                yield Row("largest logit difference", None, (after - before).nan_to_num().abs().max().item())
            if rotation := _Rotation.find(self.stock, self.patched):
                for start in (NEAR, FAR):
                    yield Row(f"rotation error from position {start:,}", *rotation.errors(start))
                yield _timed(f"rotation, {tokens} tokens", [rotation.one_pass(side, tokens) for side in (0, 1)])
                yield _timed("rotation, one token", [rotation.one_pass(side, 1) for side in (0, 1)])
            if self.takes_tokens:
                yield from self._whole_model(tokens)

    def _whole_model(self, tokens: int) -> Iterator[Row]:
        inputs, models = trial.inputs(self.stock, tokens), (self.stock, self.patched)
        yield _timed(f"whole model, prefill of {tokens}", [lambda model=model: model(**inputs) for model in models])
        try:
            stock = _decoding(self.stock, tokens)
        except Exception:  # it keeps no cache, or needs more than a token to go on
            return
        yield _timed("whole model, next token", [stock, _decoding(self.patched, tokens)], rounds=25)


def _timed(measure: str, calls: list[Any], rounds: int = 7) -> Row:
    times = compare({"stock": calls[0], "patched": calls[1]}, rounds)
    return Row(measure, times["stock"], times["patched"], seconds=True)


def _decoding(model: Any, tokens: int) -> Callable[[], object]:
    output, token = model(**trial.inputs(model, tokens), use_cache=True), trial.inputs(model, 1)
    name, cache = next((name, value) for name, value in output.items() if isinstance(value, Cache))

    def step() -> None:
        model(**token, **{name: cache})
        cache.crop(-1)

    step()
    return step


class _Rotation:
    """One forward pass's rotary work alone: the table, then each layer's call, at the model's own sizes."""

    def __init__(self, stock_module: Any, patched_module: Any, model: Any) -> None:
        key, self.found = patched_module.ropewalk_rotation
        self.table: Table = patched_module.ropewalk_tables[key]
        self.sides = [(stock_module, self.found.stock), (patched_module, self.found.stand_in)]
        self.layer_type, self.positions_rank = key[0], key[1] and key[1][0]
        self.like = torch.zeros(1, dtype=model.dtype, device=model.device)
        config = getattr(stock_module, "config", model.config)
        settings = config.to_dict()  # as a setting that differs by layer raises when read as an attribute

        def size(*names: str) -> int:
            found = (settings.get(config.attribute_map.get(name, name)) for name in names)
            return next((value for value in found if isinstance(value, int)), 1)

        self.layers = size("num_hidden_layers", "depth")
        self.heads = [
            size("num_attention_heads", "num_heads"),
            size("num_key_value_heads", "num_attention_heads", "num_heads"),
        ]

    @classmethod
    def find(cls, stock: Any, patched: Any) -> "_Rotation | None":
        pairs = zip(stock.modules(), patched.modules(), strict=True)
        rotating = [pair for pair in pairs if "ropewalk_rotation" in vars(pair[1])]
        text = [pair for pair in rotating if pair[1].ropewalk_rotation[0][1] is None]
        return cls(*(text or rotating)[0], stock) if rotating else None

    def _inputs(self, start: int, tokens: int) -> tuple[list[Tensor], Tensor]:
        generator, found = torch.Generator().manual_seed(0), self.found
        tensors = []
        for heads in self.heads[: found.tensors]:
            x = torch.randn(1, tokens, heads, found.rule.turn.head_dim, generator=generator).to(self.like)
            x = x.transpose(1, 2) if found.rule.turn.token_dim == -2 else x  # a view, as a projection gives it
            tensors.append(x if found.rank == 4 else x[0])
        positions = torch.arange(start, start + tokens, device=self.like.device)[None]
        if self.positions_rank:
            positions = positions[..., None].repeat(1, 1, self.table.axes)
        return tensors, positions[0] if self.positions_rank == 2 else positions

    def _tables(self, side: int, positions: Tensor) -> tuple[Tensor, ...]:
        tables = self.sides[side][0](self.like, positions, *[self.layer_type] * bool(self.layer_type))
        return tables if isinstance(tables, tuple) else (tables,)

    def errors(self, start: int) -> tuple[float | None, float]:
        tensors, positions = self._inputs(start, 64)
        exact = self.table.angles(self.like.cpu().double(), positions).cos_sin()
        expected = self.found.rule.reference(tensors[0].cpu().double(), *exact)

        def error(side: int) -> float:
            turned = self.sides[side][1](*tensors, *self._tables(side, positions))
            return float(((turned[0] if isinstance(turned, tuple) else turned).cpu() - expected).abs().max())

        # A stock module that looks its rows up has none this far, and on a GPU it would abort.
        rows = [len(buffer) for buffer in self.sides[0][0].buffers() if buffer.dim() == 2]
        return None if rows and start + 64 > min(rows) else error(0), error(1)

    def one_pass(self, side: int, tokens: int) -> Callable[[], object]:
        (tensors, positions), apply = self._inputs(0, tokens), self.sides[side][1]

        def run() -> None:
            arguments = (*tensors, *self._tables(side, positions))
            for _ in range(self.layers):
                apply(*arguments)

        return run

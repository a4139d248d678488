"""How far a model really reads: perplexity by position, and pass keys by length and depth, in one pass a method."""

import hashlib
import random
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ropewalk._checks import whole
from ropewalk._errors import UnsupportedModel
from ropewalk.hf import alibi
from ropewalk.hf.long import memory, passkeys
from ropewalk.hf.long.cache import branch
from ropewalk.hf.long.extend import METHODS, extend, read_trained_length
from ropewalk.hf.long.findings import Findings, Point, Run, perplexity
from ropewalk.hf.long.passkeys import Imprint, PassKey
from ropewalk.hf.long.prefill import CHUNK, Prefilled, Progress, cached_tokens, prefill, read_chunks
from ropewalk.hf.patching import patch, unpatch
from ropewalk.hf.patching.trial import check_ids

_TAIL = 2048
_STRETCHES = 32
_MOST_KEYS = 1000
_POSITION_TABLE = re.compile(r"wpe|position|pos_enc")


class _Trial(NamedTuple):
    """`key` takes the place of the text from `start`, and is asked for at the end of `length` tokens."""

    length: int
    start: int
    key: PassKey

    @property
    def stop(self) -> int:
        return self.start + self.key.statement.shape[1]


class Measurement:
    """Refuses bad input as it is made. `findings` grows while `run` works, and is valid at every moment."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        text: str,
        *,
        length: int,
        methods: Sequence[str] | None = None,
        keys: int = 10,
        reread: bool = False,
        trained_length: int | None = None,
    ) -> None:
        self.model, self.length, keys = model, whole("length", length), whole("keys", keys)
        if keys > _MOST_KEYS:
            raise ValueError(f"keys={keys} is over the limit of {_MOST_KEYS}")
        if model.config.is_encoder_decoder or not model.can_generate():
            raise UnsupportedModel(f"{type(model).__name__} is not a causal language model")
        self.stated = self.length  # a recurrent model states none
        with suppress(UnsupportedModel):
            self.stated = read_trained_length(model)
        self.trained = self.stated if trained_length is None else whole("trained_length", trained_length)
        if self.trained > self.stated and self._has_position_table():
            raise ValueError(f"trained_length={trained_length} is past the model's table of {self.stated} positions")
        self.methods = self._methods(methods)
        sample = prefill(model, torch.zeros(1, 3, dtype=torch.int64)).cache
        memory.check_fits(model, sample, length, min(self.trained, length), CHUNK)
        self.reread = reread or not passkeys.takes_imprints(sample)
        self.ids = _encode(tokenizer, text, length)
        self.has_start_token = int(self.ids[0, 0]) == tokenizer.bos_token_id
        self.lengths = _lengths(self.trained, length)
        self.tail = min(_TAIL, self.lengths[0] // 4)
        self.depths = [(index + 0.5) / keys for index in range(keys)]
        self._plan_trials(tokenizer)
        check_ids(model, self.ids, *(part for trial in self.trials for part in trial.key[:2]))
        setting = {
            "model": model.name_or_path,
            "checkpoint": _fingerprint(model),
            "dtype": str(model.dtype).removeprefix("torch."),
            "text": hashlib.sha256(self.ids.numpy().tobytes()).hexdigest()[:16],
            "lengths": self.lengths,
            "trained_length": self.trained,
            "tail": self.tail,
            "keys": keys,
            "reread": self.reread,
        }
        self.findings = Findings(setting, {method: Run() for method in self.methods})

    def _methods(self, asked: Sequence[str] | None) -> list[str]:
        is_alibi = alibi.uses_alibi(self.model)
        offered = () if self.length <= self.trained else ("alibi",) if is_alibi else METHODS
        asked = ["alibi" if is_alibi and method == "grouped" else method for method in asked or offered]
        for method in set(asked) - {"none", *offered}:
            why = "an ALiBi model has no frequencies to rescale" if offered else f"length is within {self.trained}"
            raise ValueError(f"method={method!r} does not apply, as {why}; leave it out")
        # Lifting ALiBi's limit changes no result, so a run without it would be the same run.
        return ["alibi"] if "alibi" in offered else list(dict.fromkeys(["none", *asked]))

    def _plan_trials(self, tokenizer: Any) -> None:
        draw = random.Random(0)
        planned = [
            (n, depth, PassKey.of(draw.randrange(10**4, 10**5), tokenizer))
            for n in self.lengths
            for depth in self.depths
        ]
        self.asking = max(key.question.shape[1] for *_, key in planned)
        room = self.asking + max(key.statement.shape[1] for *_, key in planned) + 1
        if self.lengths[0] < 2 * room:
            least = 2 * room * (4 if self.lengths[0] < self.trained else 1)
            raise ValueError(
                f"length={self.length} leaves no room for a pass key; it and the model need {least} tokens"
            )
        self.trials = [_Trial(n, 1 + int(depth * (n - room)), key) for n, depth, key in planned]

    def run(self, *, progress: bool = False, on_change: Callable[[], object] = lambda: None) -> Findings:
        """Measure each unfinished method. The model ends unpatched."""
        runs = self.findings.runs
        with Progress(self.model, progress) as self._bar:
            try:
                while waiting := [name for name in self.methods if not runs[name].finished]:
                    self._bar.expect(self._work(len(waiting)))
                    self._bar.set_description(waiting[0])
                    self._run_method(waiting[0], runs[waiting[0]], on_change)
                    runs[waiting[0]].finished = True
                    on_change()
                self._bar.expect(0)
            finally:
                unpatch(self.model)
        return self.findings

    def _work(self, methods: int) -> int:
        work = self._bar.work
        each = work(0, self.length)
        for trial in self.trials:
            asked = trial.length - self.asking
            each += work(trial.start, asked if self.reread else trial.stop) + work(asked, trial.length)
        windows = [n for n in self.lengths if n not in self.findings.window_perplexities and n > self.trained]
        return methods * each + len(windows) * work(0, self.trained)

    def _run_method(self, method: str, run: Run, on_change: Callable[[], object]) -> None:
        try:
            self._apply(method)
        except UnsupportedModel as reason:
            run.note = f"not measured: {reason}"
            return
        reading = _Reading(self, run, on_change)
        for index, length in enumerate(self.lengths):
            if length > self.trained and method == "none" and self._has_position_table():
                run.note = f"it has no positions past {self.trained:,}"
                return
            recalled = reading.advance(length)
            found = reading.perplexity(length - self.tail, length)
            windows = self.findings.window_perplexities
            if length not in windows and length <= self.trained and method in ("none", "alibi", "grouped"):
                windows[length] = found
            elif length not in windows:
                windows[length] = self._window_perplexity(length)
                self._apply(method)
            run.points[index : index + 1] = [Point(length, found, windows[length], self.depths, recalled)]
            on_change()
            if run.points[index].has_collapsed and length < self.length:
                run.note = f"stopped, having collapsed at {length:,}"
                return

    def _has_position_table(self) -> bool:
        """As GPT-2 and GPT-J have. Reading past its end would abort a process on a GPU."""
        tables = (*self.model.named_parameters(), *self.model.named_buffers())
        return any(
            each.dim() == 2 and _POSITION_TABLE.search(name) and len(each) < self.length for name, each in tables
        )

    def _apply(self, method: str) -> None:
        unpatch(self.model)
        if method == "none":
            with suppress(UnsupportedModel):  # it is then measured as it is
                patch(self.model)
        else:
            how = "grouped" if method == "alibi" else method
            extend(self.model, length=self.length, method=how, trained_length=self.trained)

    def _window_perplexity(self, length: int) -> float:
        """Of the same last tokens, when the unextended model reads only the trained length up to them."""
        self._apply("none")
        ids = self.ids[:, max(length - self.trained, 0) : length].clone()
        ids[:, 0] = self.ids[:, 0] if self.has_start_token else ids[:, 0]
        cache = self.read(ids[:, : -self.tail - 1], None).cache
        return perplexity(self.losses(ids[:, -self.tail - 1 :], cache)[0].mean().item())

    def read(self, ids: Tensor, cache: Any, logits: int = 1) -> Prefilled:
        for step in read_chunks(self.model, ids, cache, CHUNK, self._bar, logits=logits):
            last = step
        return last

    def losses(self, ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """Of each token after the first; all but the last go into the cache."""
        losses, steps = [], read_chunks(self.model, ids[:, :-1], cache, CHUNK, self._bar, logits=0)
        for (cache, logits), targets in zip(steps, ids[0, 1:].split(CHUNK), strict=True):  # noqa: B007
            losses.append(cross_entropy(logits[0].float(), targets.to(logits.device), reduction="none").cpu())
        return torch.cat(losses), cache


class _Reading:
    """One pass over the text. Pass keys are read and asked for on branches, so the text itself stays clean."""

    def __init__(self, measurement: Measurement, run: Run, on_change: Callable[[], object]) -> None:
        self.measurement, self.run, self.on_change = measurement, run, on_change
        self.cache: Any = None
        self.losses = torch.zeros(measurement.length)
        self.imprints: dict[int, Imprint] = {}
        self.recalled: dict[int, bool] = {}

    def perplexity(self, start: int, stop: int) -> float:
        return perplexity(self.losses[max(start, 1) : stop].mean().item())

    def advance(self, length: int) -> list[bool]:
        """Read on to `length` tokens, and return which of that length's keys are recalled."""
        measurement, asked = self.measurement, length - self.measurement.asking
        trials = dict(enumerate(measurement.trials))
        stretch = max(measurement.length // _STRETCHES, 2)
        ends = {*range(measurement.length, 1, -stretch)}
        # Position p's loss is known once p tokens are cached.
        for stop in sorted({asked, length - 1, *(end - 1 for end in ends), *(each.start for each in trials.values())}):
            start = cached_tokens(self.cache)
            if not start < stop < length:
                continue
            self.losses[start + 1 : stop + 1], self.cache = measurement.losses(
                measurement.ids[:, start : stop + 1], self.cache
            )
            if stop + 1 in ends and all(end <= stop for end, _ in self.run.by_position):  # or it was saved
                self.run.by_position.append((stop + 1, self.perplexity(stop + 1 - stretch, stop + 1)))
                self.on_change()
            for index, trial in trials.items():
                if stop == trial.start:
                    self._plant(index, trial)
                elif stop == asked and trial.length == length and not measurement.reread:
                    with passkeys.imprinted(self.cache, self.imprints.pop(index), trial.stop):
                        self.recalled[index] = self._ask(trial, self.cache)
        return [self.recalled[index] for index, trial in trials.items() if trial.length == length]

    def _plant(self, index: int, trial: _Trial) -> None:
        measurement, statement = self.measurement, trial.key.statement
        with branch(self.cache) as cache:
            if measurement.reread:
                rest = measurement.ids[:, trial.stop : trial.length - measurement.asking]
                self.recalled[index] = self._ask(trial, measurement.read(torch.cat((statement, rest), 1), cache).cache)
            else:
                self.imprints[index] = passkeys.imprint(measurement.read(statement, cache).cache, statement.shape[1])

    def _ask(self, trial: _Trial, cache: Any) -> bool:
        with branch(cache) as asking:
            return trial.key.is_recalled(self.measurement.read(trial.key.question[:, :-1], asking, logits=0).logits)


def _encode(tokenizer: Any, text: str, length: int) -> Tensor:
    for characters in (6 * length, 16 * length, len(text)):  # a tokenizer needs hundreds of bytes for each one
        ids = tokenizer(text[:characters], verbose=False)["input_ids"]
        if len(ids) >= length + 64 or len(text) <= characters:  # the cut may change the last few
            break
    if len(ids) < length:
        raise ValueError(f"the text has {len(ids):,} tokens, fewer than length={length}; pass a longer text")
    return torch.tensor([ids[:length]])


def _fingerprint(model: Any) -> str:
    """Of the config and a sample of the weights, since a folder's name may stay while they change."""
    settings = {key: value for key, value in model.config.to_diff_dict().items() if key != "transformers_version"}
    samples = [each.detach().flatten()[:: max(each.numel() // 16, 1)].tolist() for each in model.parameters()]
    return hashlib.sha256(repr((settings, samples)).encode()).hexdigest()[:16]


def _lengths(trained: int, length: int) -> list[int]:
    """Doublings of the trained length; for a model that claims more, from a quarter of `length`."""
    first = trained if trained < length else length // 4
    return sorted(
        {length, *(first << doubling for doubling in range(64) if 1.25 * (first << doubling) < length), first}
    )

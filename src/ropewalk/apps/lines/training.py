"""Trains a model on real lines, synthetic lines or both."""

import hashlib
import math
import os
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from random import Random

import torch
from tqdm import tqdm

from ropewalk._devices import is_native
from ropewalk._hub import Source
from ropewalk.apps.lines import checkpoint, cluster, runs, shapes
from ropewalk.apps.lines.batches import Batches
from ropewalk.apps.lines.config import Config
from ropewalk.apps.lines.line import Line, OnError, loaded, refuse
from ropewalk.apps.lines.losses import IGNORED, Batch, summed_losses
from ropewalk.apps.lines.model import Model
from ropewalk.apps.lines.optimizer import optimizers, set_rate
from ropewalk.apps.lines.reader import read_loaded
from ropewalk.apps.lines.recipe import Recipe
from ropewalk.apps.lines.scoring import Score
from ropewalk.apps.lines.synthesis import Synthesiser
from ropewalk.apps.lines.validation import Loaded, split, synthetic

_DIVERGED = "lower the learning rate, and name a new folder"
_STEM_ALONE = 0.32  # the share of a new model's training in which its stem learns characters, at twice the speed
_EASY_LINES = 0.1  # the share after that in which the decoder finds its way on short lines of common characters


def train(
    output: str | os.PathLike[str],
    *,
    lines: Iterable[Line] = (),
    text: str = "",
    fonts: Sequence[str | os.PathLike[str]] = (),
    start: Config | Source | None = None,
    validation: Iterable[Line] | None = None,
    recipe: Recipe | None = None,
    device: str | torch.device | None = None,
    on_error: OnError = refuse,
) -> runs.Progress:
    """Write the model with the lowest validation error to `output`. The same call resumes a run that was stopped.

    Args:
        lines: real lines, as from `transcribed`.
        fonts: with these, lines are also synthesised, from `text` and the transcriptions of `lines`.
        start: the sizes of a new model, or the folder of a trained one; by default, the shipped model.
        validation: by default, whole pages that make up a twentieth of `lines`, or else synthetic lines.
    """
    recipe, is_new = recipe or Recipe(), isinstance(start, Config)
    if text and not fonts:
        raise ValueError("there is a text to draw, but no font; name one")
    folder = Path(os.path.expanduser(output))
    with cluster.joined(device) as place, runs.claimed(folder) if cluster.rank() == 0 else nullcontext():
        torch.manual_seed(recipe.seed)
        model = Model(start, "") if isinstance(start, Config) else checkpoint.load(start)
        width = model.config.line_width
        real, by_page = list(loaded(lines, width, on_error)), _splits_by_page(folder, place)
        if validation is None:
            real, held_out = split(real, by_page=by_page)
        else:
            held_out = list(loaded(validation, width, on_error))
        examples = [(image, line.text) for line, image in real]
        transcriptions = "".join(each for _, each in examples)
        if not examples and not text:
            raise ValueError("there is nothing to train on; give transcribed lines, or a text and fonts")
        synthesiser = Synthesiser(text + transcriptions, fonts, others=model.characters) if fonts else None
        if synthesiser and synthesiser.missing:
            _say(synthesiser.omissions())
        if synthesiser and not held_out and validation is None:
            held_out = list(loaded(synthetic(synthesiser, width), width, on_error))
        if not any(line.text for line, _ in held_out):
            raise ValueError("no line is left to validate on; give at least two lines, or some to validate on")

        known = len(model.characters)
        model.grow(transcriptions + (synthesiser.characters if synthesiser else ""))
        if synthesiser and cluster.rank() == 0 and not (folder / runs.STATE).exists():  # others get it from the state
            shapes.start_embeddings(model, known, synthesiser.typecase)
        recipe = replace(recipe, learning_rate=recipe.learning_rate or (5e-3 if is_new else 2e-3))
        settings = {name: value for name, value in asdict(recipe).items() if name != "save_every"} | {
            "model": _digest([repr(model.config), model.characters[:known]]),
            "lines": _digest(each for _, each in examples),
            "text or fonts": _digest([text, model.characters, *(Path(font).name for font in fonts)]),
            "validation lines": _digest(line.text for line, _ in held_out),
            "split": "pages" if by_page else None,
        }
        batches = Batches(model, examples, synthesiser, recipe.batch_size, recipe.seed)
        total = len(model.characters)
        _say(f"{len(examples):,} real lines; {total:,} characters, of which {total - known:,} are new")
        staged = is_new and not examples
        return _Trainer(model.to(place).train(), batches, held_out, recipe, folder, settings, staged).run()


class _Trainer:
    def __init__(
        self,
        model: Model,
        batches: Batches,
        held_out: Loaded,
        recipe: Recipe,
        folder: Path,
        settings: dict,
        staged: bool,
    ) -> None:
        self.model, self.batches, self.recipe, self.folder, self.settings = model, batches, recipe, folder, settings
        self.held_out, self.staged, self.progress = held_out, staged, runs.Progress()
        self.device, self.optimizers = model.embedding.device, optimizers(model)
        if not (folder / runs.STATE).exists():
            self._save(validate=False)
        # A new run starts as a resumed one does, which gives every process the same weights.
        self.progress = runs.restore(folder, settings, model, self.optimizers)
        if self.progress.steps:
            _say(f"resuming at step {self.progress.steps:,}")

    def run(self) -> runs.Progress:
        progress, recipe = self.progress, self.recipe
        began, saved, sums = time.monotonic() - progress.seconds, progress.seconds, torch.zeros(2)
        shown = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        done, hidden = recipe.progress(progress.steps, progress.seconds), cluster.rank() > 0 or None
        with tqdm(total=1, initial=min(done, 1), bar_format=shown, disable=hidden, leave=False, smoothing=0) as bar:
            while done < 1:
                loss, characters, lines = self._step(done)
                # One clock for all, so that every process takes the same steps.
                now = (time.monotonic() - began) * (cluster.rank() == 0)
                loss, characters, lines, progress.seconds = cluster.summed([loss, characters, lines, now], self.device)
                if not math.isfinite(loss):
                    raise ValueError(f"the loss is {loss} at step {progress.steps:,}; {_DIVERGED}")
                progress.steps, progress.batches = progress.steps + 1, progress.batches + cluster.size()
                progress.lines += round(lines)
                sums += torch.tensor([loss, characters])
                done = recipe.progress(progress.steps, progress.seconds)
                bar.set_postfix_str(f"loss {sums[0] / sums[1]:.2f}", refresh=False)
                bar.update(min(done, 1) - bar.n)
                if done >= 1 or progress.seconds - saved >= recipe.save_every:
                    checked = self._save(validate=not self._stem_alone(done))
                    _say(
                        f"{min(done, 1):.0%}: step {progress.steps:,}, {progress.lines:,} lines,"
                        f" {progress.seconds / 60:.1f} min, loss {sums[0] / sums[1]:.3f}{checked}"
                    )
                    saved, sums = progress.seconds, torch.zeros(2)
        if cluster.rank() == 0:
            (self.folder / runs.STATE).unlink()
        cluster.summed([0], self.device)  # no process leaves while the first still saves
        return progress

    def _stem_alone(self, done: float) -> bool:
        return self.staged and bool(self.model.config.stem) and done < _STEM_ALONE

    def _step(self, done: float) -> tuple[float, float, float]:
        """The summed loss, and the counts of characters and lines."""
        number, stem_only = self.progress.batches + cluster.rank(), self._stem_alone(done)
        grown = (done - _STEM_ALONE * bool(self.model.config.stem)) / _EASY_LINES
        difficulty = grown if self.staged and 0 <= grown < 1 else 1.0
        batch = Batch(*(each.to(self.device) for each in self.batches.get(number, difficulty)))
        torch.manual_seed(Random(f"{self.recipe.seed} noise {number}").getrandbits(62))
        with torch.autocast(self.device.type, torch.bfloat16, is_native(torch.bfloat16, self.device)):
            losses = summed_losses(self.model, batch, stem_only=stem_only)
        characters = int((batch.tokens != IGNORED).sum())
        (losses.sum() / characters).backward()
        cluster.average([each.grad for each in self.model.parameters() if each.grad is not None])
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 2.0)
        share = min(1, (self.progress.steps + 1) / 20, (1 - done) / 0.55 + 0.01)
        set_rate(self.optimizers, (self.recipe.learning_rate or 0) * share)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return losses[int(stem_only)].item(), characters, len(batch.ink)

    def _save(self, validate: bool) -> str:
        if cluster.rank():
            return ""
        checked = ""
        if validate:
            if not all(weight.isfinite().all() for weight in self.model.state_dict().values()):
                raise ValueError(f"the weights are not finite at step {self.progress.steps:,}; {_DIVERGED}")
            error_rate = Score(read_loaded(self.model.eval(), self.held_out)).error_rate
            self.model.train()
            checked = f", validation error {error_rate:.1%}"
            if error_rate <= self.progress.error_rate:
                checkpoint.save(self.model, self.folder)
                self.progress.error_rate, checked = error_rate, checked + " (saved)"
        runs.save_state(self.folder, self.settings, self.progress, self.model, self.optimizers)
        return checked


def _splits_by_page(folder: Path, device: torch.device) -> bool:
    """A stopped run whose settings name no split held out single lines, and must go on with the same ones."""
    stopped = None if cluster.rank() else runs.stopped_settings(folder)
    return not cluster.summed([stopped is not None and not stopped.get("split")], device)[0]


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode(errors="replace")).hexdigest()


def _say(message: str) -> None:
    if cluster.rank() == 0:
        tqdm.write(message, sys.stderr)

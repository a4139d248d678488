"""The output folder of a training run, and the state from which it resumes."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.optim import Optimizer

from ropewalk.apps.lines import checkpoint, cluster
from ropewalk.apps.lines.model import Model
from ropewalk.apps.lines.sources import require_empty

STATE = "training.safetensors"
_LOCK = ".lock"


@dataclass
class Progress:
    """`error_rate` is the lowest on the validation lines so far, which is that of the saved model."""

    steps: int = 0
    batches: int = 0
    lines: int = 0
    seconds: float = 0.0
    error_rate: float = math.inf


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """`folder`, for this run alone. It is new or empty, or holds a run that was stopped."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another run is training into {folder}; stop it, or name another folder") from None
    with lock:
        try:
            if not (folder / STATE).exists():
                if (folder / checkpoint.WEIGHTS).exists():
                    raise ValueError(
                        f"{folder} holds a finished model; name another folder, and go on with --from {folder}"
                    )
                require_empty(folder)
            yield
        finally:
            (folder / _LOCK).unlink(missing_ok=True)


def save_state(folder: Path, settings: dict, progress: Progress, model: Model, optimizers: Sequence[Optimizer]) -> None:
    notes = json.dumps({"version": checkpoint.VERSION, "settings": settings, "progress": asdict(progress)})
    tensors = {"notes": torch.frombuffer(bytearray(notes.encode()), dtype=torch.uint8)}
    tensors |= {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for name, weight in model.named_parameters():
        for optimizer in optimizers:
            tensors |= {f"optimizer/{name}/{key}": value for key, value in optimizer.state.get(weight, {}).items()}
    checkpoint.write_tensors(folder / STATE, tensors)


def stopped_settings(folder: Path) -> dict | None:
    """Those of the run that `folder` holds, if any."""
    if not (folder / STATE).exists():
        return None
    with _reading(folder), safe_open(folder / STATE, "pt") as file:
        return dict(_notes(file.get_tensor("notes"), folder)["settings"])


def restore(folder: Path, settings: dict, model: Model, optimizers: Sequence[Optimizer]) -> Progress:
    """From the first process's state, which the others are sent."""
    with _reading(folder):
        if cluster.size() == 1:
            tensors = safetensors.torch.load_file(folder / STATE)
        else:
            content = b"" if cluster.rank() else (folder / STATE).read_bytes()
            tensors = safetensors.torch.load(cluster.from_first(content, model.embedding.device))
        notes = _notes(tensors["notes"], folder)
        _require_same(settings, notes["settings"], folder)
        model.load_state_dict(_under("model/", tensors))
        names = {weight: name for name, weight in model.named_parameters()}
        for optimizer in optimizers:
            for weight in (each for group in optimizer.param_groups for each in group["params"]):
                for key, value in _under(f"optimizer/{names[weight]}/", tensors).items():
                    # Fused AdamW needs its averages laid out as the weight is.
                    like = torch.empty_like(weight) if value.ndim else weight.new_empty(())
                    optimizer.state[weight][key] = like.copy_(value)
        return Progress(**notes["progress"])


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, KeyError, json.JSONDecodeError, UnicodeDecodeError):
        raise ValueError(f"{folder / STATE} is damaged; name another folder, and go on with --from {folder}") from None


def _notes(packed: Tensor, folder: Path) -> dict:
    notes = json.loads(packed.numpy().tobytes())
    if notes["version"] != checkpoint.VERSION:
        raise ValueError(f"{folder / STATE} has format version {notes['version']}; upgrade ropewalk")
    return notes


def _require_same(settings: dict, saved: dict, folder: Path) -> None:
    if changed := [name for name, value in settings.items() if saved.get(name) != value]:
        differs = f"differs in its {', '.join(changed)}"
        if cluster.rank():
            raise ValueError(f"the first machine's run {differs}; give every machine the same")
        raise ValueError(
            f"{folder} holds a stopped run that {differs}; repeat its command to resume it, or name another folder"
        )


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

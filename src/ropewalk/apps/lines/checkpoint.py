"""A model on disk: `config.json` and `model.safetensors`."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ropewalk._files import replacing, write_whole
from ropewalk._hub import Source, model_file, read_json
from ropewalk.apps.lines.config import Config
from ropewalk.apps.lines.model import Model

SHIPPED = Path(__file__).with_name("shipped")
CONFIG, WEIGHTS = "config.json", "model.safetensors"
FORMAT, VERSION = "ropewalk-lines", 1


def save(model: Model, folder: Path) -> None:
    """The config is the same all through a run, so a stop between the two files leaves a whole model or none."""
    config = {"format": FORMAT, "version": VERSION, "sizes": asdict(model.config), "characters": model.characters}
    write_whole(folder / CONFIG, (json.dumps(config, ensure_ascii=False, indent=1) + "\n").encode())
    write_tensors(folder / WEIGHTS, model.state_dict())


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Straight from the tensors, with no copy of the file in memory."""
    with replacing(path) as partial:
        try:
            safetensors.torch.save_file({name: each.cpu().contiguous() for name, each in tensors.items()}, partial)
        except SafetensorError as error:
            raise OSError(str(error).rpartition("I/O error: ")[2]) from None


def load(source: Source | None = None) -> Model:
    """The model of a folder or a hub id, or else the shipped one, in float32 on the CPU."""
    source = SHIPPED if source is None else source
    config = read_json(path := model_file(source, CONFIG))
    if config.get("format") != FORMAT:
        raise ValueError(f"{source} is not a model of `ropewalk lines`; name a folder that `lines train` wrote")
    if config.get("version") != VERSION:
        raise ValueError(f"{path} has format version {config.get('version')!r}, and not {VERSION}; upgrade ropewalk")
    characters = config.get("characters")
    try:
        if not isinstance(characters, str) or not 0 < len(set(characters)) == len(characters):
            raise ValueError("its characters must be one string, not empty and without repeats")
        if re.search("[\0-\b\ud800-\udfff]", characters):
            raise ValueError("its characters must be text, without control codes or halves of surrogate pairs")
        sizes = Config.from_dict(config.get("sizes"))
        with torch.device("meta"):  # so that no memory is taken for sizes that the weights do not bear out
            model = Model(sizes, characters)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    try:
        weights = safetensors.torch.load_file(path := model_file(source, WEIGHTS))
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    wanted = model.state_dict()
    for name in sorted(wanted.keys() | weights.keys()):
        if name not in wanted or name not in weights or weights[name].shape != wanted[name].shape:
            raise ValueError(f"{path} does not go with its {CONFIG}: they differ in {name}")
        like = wanted[name]  # by hand, as the model's `to_empty` imports SymPy, which takes half a second
        weights[name] = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype).copy_(weights[name])
        if not weights[name].isfinite().all():
            raise ValueError(f"{path} is damaged: {name} holds values that are not finite")
    model.load_state_dict(weights, assign=True)
    for rotary in (model.axial, model.mrope):
        rotary.to_empty(device="cpu")
    return model.eval()

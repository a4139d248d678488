"""Reads a checkpoint's files, from a folder or the hub, and refuses any that do not fit its config."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors, hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ropewalk.apps.perception.config import Config
from ropewalk.apps.perception.vocabulary import Vocabulary

Weights = dict[str, Tensor]


class Checkpoint:
    """The config is read at once, so that a wrong model is refused before its weights are downloaded."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._source, self._folder = source, Path(source).expanduser()
        if self._folder.is_file():
            raise ValueError(f"{source} is a file; name the folder that holds the model")
        if not isinstance(source, str) and not self._folder.exists():
            raise FileNotFoundError(f"{source} does not exist")
        settings = self._json("config.json")
        names = [settings.get("model_type"), settings.get("architectures")]
        if any(names) and "falcon" not in str(names).lower():
            raise ValueError(f"{source} is a {names[0] or names[1]} model, not Falcon Perception or Falcon OCR")
        try:
            self.config = Config.from_dict(settings)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the config of {source} is not valid: {error}") from None

    def vocabulary(self) -> Vocabulary:
        special, settings = (self._optional(name) for name in ("special_tokens_map.json", "tokenizer_config.json"))
        roles: dict[str, Any] = {role: text for role, text in special.items() if isinstance(text, str)}
        if isinstance(specific := settings.get("model_specific_special_tokens"), dict):
            roles |= specific
        for role in ("eos_token", "bos_token"):
            if token := settings.get(role) or special.get(role):
                roles[role] = token.get("content") if isinstance(token, dict) else token
        return Vocabulary(self._json("tokenizer.json"), roles, self.config)

    def weights(self) -> Weights:
        path = self._file("model.safetensors")
        try:
            weights = load_file(path)
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged or incomplete ({error}); download it again") from None
        if self.config.n_layers > len(weights):
            raise ValueError(f"{path} has {len(weights)} tensors, too few for n_layers={self.config.n_layers}")
        shapes = self.config.shapes()
        if missing := [name for name in shapes if name not in weights]:
            raise ValueError(f"{path} lacks the tensor {_some(missing)}")
        if extra := [name for name in weights if name not in shapes]:
            raise ValueError(f"{path} holds {_some(extra)}, for which config.json has no place")
        for name, shape in shapes.items():
            if (found := weights[name].shape) != shape:
                raise ValueError(f"{name} has shape {list(found)} in {path}, but config.json implies {list(shape)}")
            if weights[name].dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
                raise ValueError(f"{name} is {weights[name].dtype} in {path}; use a checkpoint that is not quantised")
        return weights

    def _file(self, name: str) -> Path:
        if not self._folder.is_dir():
            return _download(str(self._source), name)
        if not (self._folder / name).is_file():
            raise FileNotFoundError(f"{self._source} has no {name}")
        return self._folder / name

    def _json(self, name: str) -> dict[str, Any]:
        path = self._file(name)
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} holds a JSON {type(content).__name__}, not an object")
        return content

    def _optional(self, name: str) -> dict[str, Any]:
        try:
            return self._json(name)
        except FileNotFoundError:
            return {}


def _download(model: str, name: str) -> Path:
    try:
        return Path(hf_hub_download(model, name))
    except errors.HFValidationError:
        raise FileNotFoundError(f"{model} does not exist, and is not a hub id") from None
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        reason = "cannot be reached" if response is None else f"answers {response.status_code}"
        raise FileNotFoundError(f"{model} is not a folder, and the hub {reason} for its {name}") from None


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")

"""Reads a checkpoint's files, from a folder or the hub, and refuses any that do not fit its config."""

import os
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ropewalk._hub import model_file, read_json
from ropewalk.apps.perception.config import Config
from ropewalk.apps.perception.vocabulary import Vocabulary

Weights = dict[str, Tensor]


class Checkpoint:
    """The config is read at once, so that a wrong model is refused before its weights are downloaded."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._source = source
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
        path = model_file(self._source, "model.safetensors")
        try:
            weights = load_file(path)
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged or incomplete ({error}); download it again") from None
        for key in ("n_layers", "num_segm_layers"):  # or listing their tensors might never end
            if getattr(self.config, key) > len(weights):
                raise ValueError(f"{path} has {len(weights)} tensors, too few for {key}={getattr(self.config, key)}")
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

    def _json(self, name: str) -> dict[str, Any]:
        return read_json(model_file(self._source, name))

    def _optional(self, name: str) -> dict[str, Any]:
        try:
            return self._json(name)
        except (FileNotFoundError, ConnectionError):  # offline, a file that was never there looks unreachable
            return {}


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")

"""Assemble one family's model and inputs."""

import contextlib
import copy
import dataclasses
import importlib
import inspect
from unittest import mock

import torch
from transformers import PreTrainedModel

from .configs import shrink
from .discovery import rotary_families
from .images import grid_image
from .inputs import text
from .recipes import RECIPES, Recipe
from .weights import randomize

_MAX_PARAMETERS = 30_000_000
_HEADS = ("ForConditionalGeneration", "ForCausalLM", "ForMaskedLM", "ForCTC", "Model", "")
_OUTPUTS = ("logits", "last_hidden_state")


@dataclasses.dataclass
class Case:
    """A tiny model in eval mode, and keyword arguments that make its rotation run."""

    model: PreTrainedModel
    inputs: dict
    generates: bool
    output_name: str | None = None

    def output(self):
        """Run the forward pass and return the logits or the main hidden state, the same on every call."""
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            # A copy, because some models write to their inputs (the video trackers keep their state there).
            result = self.model(**copy.deepcopy(self.inputs))
        if self.output_name:
            value = getattr(result, self.output_name)
            return value if torch.is_tensor(value) else value[0]
        return next(result[name] for name in _OUTPUTS if name in result)


def _model_class(family, name):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    if name:
        return getattr(module, name)
    # The shortest name with the preferred head is the top-level model, not one of its parts.
    names = sorted((name for name in module.__all__ if "PreTrained" not in name), key=len)
    return next(getattr(module, name) for head in _HEADS for name in names if name.endswith(head))


def _with_overrides(default, settings, overrides):
    text_config = default.get_text_config(decoder=True)
    for name in default.sub_configs:
        if getattr(default, name, None) is text_config:
            return settings | {name: settings.get(name, {}) | overrides}
    return settings | overrides


def _without_loss_backends(family, model_class):
    """EoMT asks for scipy when it is constructed, though only its training loss uses it."""
    if family != "eomt_dinov3":
        return contextlib.nullcontext()
    return mock.patch(f"{model_class.__module__}.requires_backends")


def _usual_inputs(model):
    takes_grid = "image_grid_thw" in inspect.signature(model.forward).parameters
    return grid_image(model) if takes_grid else text(model)


def build(family, **text_config_overrides):
    """Return the family's `Case`, the same on every call. Overrides go to the text config, if there is one."""
    if family not in rotary_families():
        raise ValueError(f"{family!r} is not a rotary family of the installed transformers")
    recipe = RECIPES.get(family, Recipe())
    model_class = _model_class(family, recipe.model)
    default = model_class.config_class()
    config = shrink(default, _with_overrides(default, recipe.settings, text_config_overrides))

    with torch.random.fork_rng(devices=[]), _without_loss_backends(family, model_class):
        with torch.device("meta"):
            size = model_class(config).num_parameters()
        if size > _MAX_PARAMETERS:
            raise ValueError(f"{family} still has {size:,} parameters after shrinking")
        torch.manual_seed(0)
        model = model_class(config).float().eval()
        randomize(model)
        with torch.no_grad():
            inputs = (recipe.inputs or _usual_inputs)(model)
    return Case(model, inputs, recipe.generates and model.can_generate(), recipe.output)

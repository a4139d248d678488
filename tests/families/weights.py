"""Random weights under which a wrong rotation shows in the output."""

import re

import torch
from torch import nn

_GATE = re.compile(r"gate|scale|lambda|gamma|alpha")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@torch.no_grad()
def randomize(model):
    """Give each matrix unit gain, and open the gates that start shut.

    With the stock standard deviation of 0.02 a tiny model's attention is nearly uniform, whatever the rotation.
    """
    start = getattr(model.config, "initializer_range", None)
    for module in model.modules():
        # Mimi's codebooks start as zeros, which would give every sound the same code.
        if hasattr(module, "embed_sum"):
            module.embed_sum.normal_(std=module.embed_sum.shape[-1] ** -0.5)
        for name, weight in module.named_parameters(recurse=False):
            if not weight.is_floating_point() or not weight.numel():
                continue
            if weight.squeeze().ndim > 1 and "Norm" not in type(module).__name__:
                fan_in = weight[0].numel() if isinstance(module, _CONVOLUTIONS) else weight.shape[-1]
                weight.normal_(std=fan_in**-0.5)
            elif isinstance(module, nn.BatchNorm2d) and name == "weight":
                weight.fill_(1.0)  # EfficientLoFTR starts these near zero, which erases the image.
            elif "Norm" in type(module).__name__:
                # Unequal gains, because a uniform norm commutes with the rotation and would hide their order.
                weight.add_(torch.randn_like(weight), alpha=0.1)
            elif name == "A_log":
                # A recurrent layer that forgets at once can output almost zero, which the next norm magnifies.
                weight.clamp_(max=-2.0)
            # A gate that starts at the initializer range is open: the model divides by that number (Dory).
            elif _GATE.search(name) and weight.abs().max() < 0.2 and weight.max() != start:
                weight.fill_(0.5)

    # Unscaled scores (Gemma 4, Dia, Granite) make the softmax so sharp that it magnifies rounding noise.
    for module in model.modules():
        scaling = getattr(module, "scaling", None)
        if (
            isinstance(scaling, (int, float))
            and scaling == 1
            and hasattr(module, "q_proj")
            and hasattr(module, "head_dim")
        ):
            last = module.q_norm if hasattr(getattr(module, "q_norm", None), "weight") else module.q_proj
            last.weight.mul_(module.head_dim**-0.5)

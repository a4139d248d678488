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
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if not weight.is_floating_point() or not weight.numel():
                continue
            if weight.squeeze().ndim > 1 and "Norm" not in type(module).__name__:
                fan_in = weight[0].numel() if isinstance(module, _CONVOLUTIONS) else weight.shape[-1]
                weight.normal_(std=fan_in**-0.5)
            elif "Norm" in type(module).__name__:
                # Unequal gains, because a uniform norm commutes with the rotation and would hide their order.
                weight.add_(torch.randn_like(weight), alpha=0.1)
            elif _GATE.search(name) and weight.abs().max() < 0.2:
                weight.fill_(0.5)

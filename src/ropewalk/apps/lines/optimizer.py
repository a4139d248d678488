"""Muon for the hidden matrices, and AdamW for the rest."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ropewalk.apps.lines import cluster
from ropewalk.apps.lines.model import Model

_MOMENTUM, _DECAY = 0.9, 0.03


class Muon(Optimizer):
    """torch's own takes no convolutions, and works in bfloat16, which many CPUs emulate at a fortieth of the speed."""

    def __init__(self, parameters: list[torch.nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.0, "share": 1.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        rate = self.param_groups[0]["lr"]
        weights = sorted((each for each in self.param_groups[0]["params"] if each.grad is not None), key=Tensor.numel)
        rank, processes = cluster.rank(), cluster.size()
        for number, weight in enumerate(weights):
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            if number % processes == rank:  # the processes share out the work
                update = _orthogonal(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
                # This scale gives the update about the size of AdamW's, so that one rate serves both.
                weight.mul_(1 - rate * _DECAY).sub_(
                    update.view(weight.shape), alpha=rate * 0.2 * max(update.shape) ** 0.5
                )
        if processes > 1:
            for sent in [dist.broadcast(w, number % processes, async_op=True) for number, w in enumerate(weights)]:
                sent.wait()


def _orthogonal(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near 1, by Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T.contiguous()
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def optimizers(model: Model) -> list[Optimizer]:
    hidden = [
        weight
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and weight.shape[1] > 1 and name not in ("embedding", "extra_tokens")
    ]
    rest = [weight for weight in model.parameters() if not any(weight is each for each in (*hidden, model.embedding))]
    # Adam moves a rare character's row far at each sight of it, so the embedding learns slowly.
    groups = [{"params": rest, "share": 0.5}, {"params": [model.embedding], "share": 0.15}]
    return [Muon(hidden), torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.0, fused=True)]


def set_rate(optimizers: list[Optimizer], rate: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate * group["share"]

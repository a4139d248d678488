"""The transformer block, which is Qwen3's, and the convolutional stem."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ropewalk as rw
from ropewalk.apps.lines.config import PATCH, Config, Stack

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def norm(width: int) -> nn.RMSNorm:
    return nn.RMSNorm(width, eps=1e-6)


class Block(nn.Module):
    """Grouped queries, normed queries and keys, and SwiGLU."""

    def __init__(self, sizes: Stack) -> None:
        super().__init__()
        self.heads, self.head_dim = (sizes.heads, sizes.key_heads, sizes.key_heads), sizes.head_dim
        self.attention_norm, self.mlp_norm = norm(sizes.width), norm(sizes.width)
        self.q_norm, self.k_norm = norm(sizes.head_dim), norm(sizes.head_dim)
        self.qkv = nn.Linear(sizes.width, sum(self.heads) * sizes.head_dim, bias=False)
        self.out = nn.Linear(sizes.heads * sizes.head_dim, sizes.width, bias=False)
        self.gate_up = nn.Linear(sizes.width, 2 * sizes.hidden, bias=False)
        self.down = nn.Linear(sizes.hidden, sizes.width, bias=False)
        # A block starts as the identity, so the stem's features reach the losses from the first step.
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, phases: rw.Phases, attend: Attend) -> Tensor:
        """`attend` may answer for the last tokens alone, and then only they go on."""
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_dim)).split(self.heads, 2)
        q, k = phases.rotate(self.q_norm(q.float()).to(v.dtype), self.k_norm(k.float()).to(v.dtype), token_dim=1)
        mixed = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2).flatten(2)
        x = x[:, x.shape[1] - mixed.shape[1] :] + self.out(mixed)
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class _Convolution(nn.Sequential):
    def __init__(self, channels: int, out: int, size: int, stride: int = 1) -> None:
        convolution = nn.Conv2d(channels, out, size, stride, (size - 1) // 2, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(out), nn.ReLU(inplace=True))


class _Residual(_Convolution):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Stem(nn.Module):
    """From ink, `[batch, height, width]`, to a vector for each token, `[batch, rows * cols, width]`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.stages, width = nn.Sequential(), config.encoder.width
        if config.stem:
            fine, middle, coarse = config.stem
            self.stages.append(_Convolution(1, fine, 6, 2)).append(_Residual(fine, fine, 3))
            self.stages.append(_Convolution(fine, middle, 3, 2)).append(_Residual(middle, middle, 3))
            self.stages.append(_Convolution(middle, coarse, 3, 2)).append(_Residual(coarse, coarse, 3))
            self.project = nn.Conv2d(coarse, width, (3, config.merge + 2), (1, config.merge), 1, bias=False)
        else:
            self.project = nn.Conv2d(1, width, (PATCH, PATCH * config.merge), (PATCH, PATCH * config.merge))
        self.norm = nn.BatchNorm2d(width) if config.stem else nn.Identity()

    def forward(self, ink: Tensor) -> Tensor:
        x = ink[:, None]
        if self.stages:  # 8 samples to a patch's side, which three halvings bring to one
            x = F.interpolate(x, [side // PATCH * 8 for side in ink.shape[1:]], mode="bicubic", antialias=True)
            x = self.stages(x.to(memory_format=torch.channels_last))
        return self.norm(self.project(x)).flatten(2).transpose(1, 2)

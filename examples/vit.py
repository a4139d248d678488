"""A vision transformer with learned Golden Gate RoPE: train, run at another size, compile and export.

python examples/vit.py
"""

import torch
import torch.nn.functional as F
from decoder import HEAD_DIM, HEADS, WIDTH, Block, train
from torch import nn

import ropewalk as rw

PATCH = 4


class ViT(nn.Module):
    def __init__(self):
        super().__init__()
        # For axial RoPE instead: rw.axial(HEAD_DIM), and a grid that is not normalized.
        self.rope = rw.golden_gate(HEAD_DIM, heads=HEADS, min_freq=0.5, max_freq=3, learnable=True)
        self.patches, self.cls = nn.Conv2d(1, WIDTH, PATCH, PATCH), nn.Parameter(torch.randn(1, 1, WIDTH))
        self.blocks, self.head = nn.ModuleList([Block(causal=False)]), nn.Linear(WIDTH, 4)

    def forward(self, images):
        x = self.patches(images)
        phases = self.rope.phases(rw.grid(*x.shape[2:], cls=True, normalized=True).to(x.device))
        x = torch.cat((self.cls.expand(len(x), -1, -1), x.flatten(2).mT), 1)
        for block in self.blocks:
            x = block(x, phases)
        return self.head(x[:, 0])


def pictures(count, side=16):
    """One quarter of each is bright. Only positions can tell which."""
    quarters = torch.randint(4, (count,))
    images = F.interpolate(F.one_hot(quarters, 4).view(count, 1, 2, 2).float(), (side, side))
    return images + 0.1 * torch.randn_like(images), quarters


def loss(model):
    images, quarters = pictures(16)
    return F.cross_entropy(model(images), quarters)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = ViT()
    train(model, lambda step: loss(model), 100)

    with torch.no_grad():
        images, quarters = pictures(100, side=32)  # twice the size that it was trained at
        print(f"{(model(images).argmax(1) == quarters).float().mean():.0%} right")
        torch.testing.assert_close(torch.compile(model, fullgraph=True)(images), model(images), atol=1e-4, rtol=0)
        torch.testing.assert_close(
            torch.export.export(model, (images,)).module()(images), model(images), atol=1e-4, rtol=0
        )
        print("compiled and exported")

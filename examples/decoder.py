"""A decoder with RoPE, from scratch: train, generate from a cache, compile and export.

python examples/decoder.py
"""

import torch
import torch.nn.functional as F
from torch import nn

import ropewalk as rw

WIDTH, HEADS, HEAD_DIM, TOKENS = 48, 4, 12, 16


class Block(nn.Module):
    def __init__(self, causal=True):
        super().__init__()
        self.causal = causal
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 96), nn.GELU(), nn.Linear(96, WIDTH))

    def forward(self, x, phases, cache=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        q, k = phases.rotate(q, k)  # before the cache, so that each key is turned once
        if cache is not None:
            if self in cache:
                k, v = (torch.cat(pair, 2) for pair in zip(cache[self], (k, v), strict=True))
            cache[self] = k, v
        x = x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=self.causal and bool(q.shape[2] > 1))


class Decoder(nn.Module):
    def __init__(self, rope):
        super().__init__()
        self.rope, self.embed, self.head = rope, nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, ids, positions, cache=None):
        return self.decode(self.embed(ids), positions, cache)

    def decode(self, x, positions, cache=None):
        phases = self.rope.phases(positions)  # once for all layers
        for block in self.blocks:
            x = block(x, phases, cache)
        return self.head(x)


def sequences(count, length):
    """Each repeats its first three tokens, so the next token is found by position alone."""
    return torch.randint(TOKENS, (count, 3)).repeat(1, length)[:, :length]


def repeat_loss(model, length=12, count=32):
    ids = sequences(count, length + 1)
    return F.cross_entropy(model(ids[:, :-1], torch.arange(length))[:, 2:].mT, ids[:, 3:])


def train(model, loss, steps):
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for step in range(steps):
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Decoder(rw.rope(HEAD_DIM, theta=100))
    train(model, lambda step: repeat_loss(model), 200)

    with torch.no_grad():
        ids, cache = [7, 1, 4], {}
        logits = model(torch.tensor([ids]), torch.arange(3), cache)
        for position in range(3, 9):
            ids.append(int(logits[0, -1].argmax()))
            logits = model(torch.tensor([ids[-1:]]), torch.tensor([position]), cache)
        print("generated", ids)

        inputs = sequences(2, 10), torch.arange(10)
        torch.testing.assert_close(torch.compile(model, fullgraph=True)(*inputs), model(*inputs), atol=1e-4, rtol=0)
        length = torch.export.Dim("length", min=2)
        program = torch.export.export(
            model, (inputs[0].contiguous(), inputs[1]), dynamic_shapes=({1: length}, {0: length})
        )
        longer = sequences(2, 50), torch.arange(50)
        torch.testing.assert_close(program.module()(*longer), model(*longer), atol=1e-4, rtol=0)
        print("compiled and exported")

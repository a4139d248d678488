"""A vision transformer with axial RoPE, and a decoder with MRoPE that writes the line after its patches."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ropewalk as rw
from ropewalk.apps.lines.config import END, PATCH, Config
from ropewalk.apps.lines.layers import Block, Stem, norm

attention = partial(F.scaled_dot_product_attention, enable_gqa=True)
LayerAttend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def _normal(*shape: int, std: float = 1.0) -> nn.Parameter:
    weight = torch.empty(shape)
    # On the meta device, `normal_` would import torch's compiler, which takes over a second.
    return nn.Parameter(weight if weight.is_meta else weight.normal_(std=std))


def _unpacked(batches: list[Tensor], tokens: Tensor) -> list[Tensor]:
    parts = tokens.split([each.shape[0] * each.shape[1] for each in batches])
    return [part.unflatten(0, each.shape[:2]) for part, each in zip(parts, batches, strict=True)]


def packed(batches: list[Tensor], q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool = False) -> Tensor:
    """Attention within each line, where the tokens of `batches` stand in one row so as to share the other layers."""
    split = [[part.transpose(1, 2) for part in _unpacked(batches, each[0].transpose(0, 1))] for each in (q, k, v)]
    mixed = [attention(q, k, v, is_causal=is_causal) for q, k, v in zip(*split, strict=True)]
    return torch.cat([each.transpose(1, 2).flatten(0, 1) for each in mixed]).transpose(0, 1)[None]


class Model(nn.Module):
    """Token n stands for `characters[n - 1]`."""

    def __init__(self, config: Config, characters: str) -> None:
        super().__init__()
        self.config, self.characters = config, characters
        encoder, decoder = config.encoder, config.decoder
        self.stem = Stem(config)
        self.extra_tokens = _normal(1, config.cls + config.registers, encoder.width)
        self.encoder = nn.ModuleList(Block(encoder) for _ in range(encoder.layers))
        self.encoder_norm = norm(encoder.width)
        self.connector = nn.Linear(encoder.width, decoder.width, bias=False)
        if not self.connector.weight.is_meta:  # as in `_normal`
            nn.init.orthogonal_(self.connector.weight)
        self.embedding = _normal(len(characters) + 1, decoder.width, std=decoder.width**-0.5)
        # Or the residual stream would carry each character straight to the tied head, which would repeat it.
        self.inlet = nn.Linear(decoder.width, decoder.width, bias=False)
        self.decoder = nn.ModuleList(Block(decoder) for _ in range(decoder.layers))
        self.decoder_norm = norm(decoder.width)
        self.axial = rw.axial(encoder.head_dim, theta=encoder.theta)
        self.mrope = rw.mrope(decoder.head_dim, theta=decoder.theta)
        self.stem.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def grid(self, height: int) -> tuple[int, int]:
        """The rows and columns of tokens for a line of this height."""
        return height // PATCH, self.config.columns // self.config.merge

    def see(self, *inks: Tensor, stem_only: bool = False) -> list[Tensor]:
        """The decoder's prefix, `[batch, rows * cols, width]`, for each batch of lines of one height."""
        batches = [torch.cat((self.extra_tokens.expand(len(ink), -1, -1), self.stem(ink)), 1) for ink in inks]
        grid = partial(rw.grid, cls=self.config.cls, registers=self.config.registers)
        places = torch.cat([grid(*self.grid(ink.shape[1])).repeat(len(ink), 1) for ink in inks])
        x = torch.cat([each.flatten(0, 1) for each in batches])[None]
        phases = self.axial.phases(places.to(x.device))
        for block in () if stem_only else self.encoder:
            x = block(x, phases, partial(packed, batches))
        prefixes = _unpacked(batches, self.connector(self.encoder_norm(x[0])).float())
        return [each[:, self.extra_tokens.shape[1] :] for each in prefixes]

    def positions(self, height: int, tokens: int) -> Tensor:
        """`[patches + tokens, 3]`, for a line and the tokens written after it."""
        rows, cols = self.grid(height)
        image = rw.Image(rows, cols) if self.config.positions == "mrope" else rw.Text(rows * cols)
        return rw.layout([image, rw.Text(tokens)], scheme="anandasky").positions.to(self.embedding.device)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.inlet(F.rms_norm(F.embedding(tokens, self.embedding), self.embedding.shape[1:])).float()

    def decode(self, x: Tensor, positions: Tensor, attend: LayerAttend) -> Tensor:
        phases = self.mrope.phases(positions)
        for layer, block in enumerate(self.decoder):
            x = block(x, phases, partial(attend, layer))
        return self.decoder_norm(x)

    def write(self, prefix: Tensor, tokens: Tensor, watch: Callable[[int, Tensor, Tensor, Tensor], None]) -> Tensor:
        """The states after each of `tokens`. `watch` is shown each layer's number, queries, keys and values."""
        count, patches = tokens.shape[1], prefix.shape[1]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            watch(layer, q, k, v)
            if layer < len(self.decoder) - 1:
                return attention(q, k, v, is_causal=True)
            # Nothing reads the patches' last states.
            seen = torch.ones(count, patches + count, dtype=torch.bool, device=q.device).tril(patches)
            return attention(q[:, :, patches:], k, v, seen)

        height = patches // self.grid(0)[1] * PATCH
        return self.decode(torch.cat((prefix, self.embed(tokens)), 1), self.positions(height, count), attend)

    def logits(self, states: Tensor) -> Tensor:
        return F.linear(states, self.embedding).float()

    def grow(self, characters: str) -> None:
        """Add those of `characters` that are new. The others keep their tokens and their weights."""
        if new := "".join(sorted(set(characters) - set(self.characters))):
            known = self.embedding.detach()
            rows = known.std() * torch.randn(len(new), known.shape[1], device=known.device)
            if self.characters:  # near the mean, a new character takes next to no probability from the known ones
                rows = known.mean(0) + 0.1 * rows
            self.embedding, self.characters = nn.Parameter(torch.cat((known, rows))), self.characters + new

    def spell(self, tokens: list[int]) -> str:
        return "".join(self.characters[token - 1] for token in tokens if token != END)

"""AnyUp: spreads the features of the patches over the pixels, guided by the picture.

Maps are `[bands, pixels, channels]`, and a band is one row of cells. Its group norms need the whole canvas, so each
step sweeps the bands once, and gathers the statistics for the next while a band is still in the processor's cache.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

import ropewalk as rw
from ropewalk.apps.perception.checkpoint import Weights
from ropewalk.apps.perception.config import PATCH, UPSAMPLER_HEADS, UPSAMPLER_WIDTH
from ropewalk.apps.perception.layers import rms

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_GROUPS, _GROUP_EPS = 8, 1e-5
_TILE = 32  # output pixels on a side that attend together


class Upsampler:
    """It computes in float32."""

    def __init__(self, weights: Weights, device: torch.device) -> None:
        self._device = device
        self._weights = {
            name.removeprefix("itok_upsampler."): tensor.to(device, torch.float32)
            for name, tensor in weights.items()
            if name.startswith(("itok_upsampler.", "conv_segm."))
        }

    def cell_features(self, hidden: Tensor, canvas: int) -> Tensor:
        """The patches' hidden states at the top left of the square canvas, convolved: `[cells, cells, channels]`."""
        rows, cols, _ = hidden.shape
        grid = functional.pad(hidden.float(), (0, 0, 0, canvas // PATCH - cols, 0, canvas // PATCH - rows))
        return _convolve(grid, self._weights["conv_segm.weight"], padding=1) + self._weights["conv_segm.bias"]

    def __call__(self, hidden: Tensor, pixels: Tensor, canvas: int, ratio: int) -> Tensor:
        """`[rows * ratio, cols * ratio, channels]`, for the hidden states `[rows, cols, dim]` of `pixels`."""
        rows, cols, _ = hidden.shape
        cells, values = canvas // PATCH, self.cell_features(hidden, canvas)
        if ratio == 1:
            return values[:rows, :cols]
        queries, keys = self._guides(pixels.to(self._device), canvas, ratio)
        queries = queries[: rows * ratio + 1, : cols * ratio + 1]  # all that the convolution sees of the image
        queries = _convolve(queries, self._weights["cross_decode.conv2d.weight"], padding=1)
        both = torch.cat([keys, self._feature_keys(values)], 2)
        both = functional.pad(both.permute(2, 0, 1), (1, 1, 1, 1), mode="reflect").permute(1, 2, 0)
        keys = self._encode("aggregation", _convolve(both, self._weights["aggregation.0.weight"], padding=0))
        return self._attend(queries[: rows * ratio, : cols * ratio], keys.view(cells, cells, -1), values, ratio)

    def _guides(self, pixels: Tensor, canvas: int, ratio: int) -> tuple[Tensor, Tensor]:
        """The picture's part in the queries, `ratio` to a cell, and in the keys."""
        image = functional.pad(pixels, (0, 0, 0, canvas - pixels.shape[1], 0, canvas - pixels.shape[0]))
        image = (image / 2 + 0.5 - image.new_tensor(_MEAN)) / image.new_tensor(_DEVIATION)
        image = image.view(canvas // PATCH, PATCH * canvas, 3)
        encoded, work, spare = (image.new_empty(*image.shape[:2], UPSAMPLER_WIDTH) for _ in range(3))
        self._encode("image_encoder", torch.matmul(image, self._matrix("image_encoder.0"), out=encoded), spare)
        self._rotate(encoded.view(-1, PATCH, canvas, UPSAMPLER_WIDTH))
        guides = []
        for name, side in (("query_encoder", PATCH // ratio), ("key_encoder", PATCH)):

            def pool(band: Tensor, side: int = side) -> Tensor:
                rows = band.view(PATCH // side, side, -1).mean(1)
                return rows.view(-1, side, UPSAMPLER_WIDTH).mean(1)

            torch.matmul(encoded, self._matrix(f"{name}.0"), out=work)
            guides.append(self._encode(name, work, spare, pool).view(canvas // side, canvas // side, -1))
        return guides[0], guides[1]

    def _rotate(self, bands: Tensor) -> None:
        """Not a rotation that `rw.Rotary` could do: the two channels of a pair each have an angle of their own."""
        canvas, half = bands.shape[2], UPSAMPLER_WIDTH // 2
        places = torch.arange(canvas, device=self._device)[:, None] / (canvas - 1)
        down, across = (places * frequencies for frequencies in self._weights["rope.freqs"])
        for band, rows in zip(bands, down.split(PATCH), strict=True):
            angles = rows[:, None] + across
            partners = torch.cat([-band[..., half:], band[..., :half]], 2)
            band.mul_(angles.cos()).addcmul_(partners, angles.sin_())

    def _feature_keys(self, values: Tensor) -> Tensor:
        """The features' part in the keys."""
        cells, _, channels = values.shape
        basis = self._weights["key_features_encoder.0.basis"].flatten(1).T

        def windows(grid: Tensor) -> Tensor:
            return functional.pad(grid, (0, 0, 2, 2, 2, 2)).unfold(0, 5, 1).unfold(1, 5, 1)

        inside = windows(values.new_ones(cells, cells, 1)).sum((3, 4))[..., None]
        rows = [
            # A reshape and not a transpose, as the model was trained.
            ((row.flatten(2) / taps) @ basis).view(cells, UPSAMPLER_WIDTH, channels).softmax(1).mean(2)
            for row, taps in zip(windows(functional.normalize(values, dim=2)), inside, strict=True)
        ]
        return self._encode("key_features_encoder", torch.stack(rows))

    def _encode(
        self, name: str, x: Tensor, spare: Tensor | None = None, pool: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """An encoder's two residual blocks, in place, and then `pool` on each band."""
        x = x.contiguous()
        spare = torch.empty_like(x) if spare is None else spare
        moments = _moments(x)
        for block in (f"{name}.1.block", f"{name}.2.block"):
            activate, matrix = self._activation(f"{block}.0", moments), self._matrix(f"{block}.2")
            moments = _moments(torch.mm(activate(band), matrix, out=out) for band, out in zip(x, spare, strict=True))
            activate, matrix = self._activation(f"{block}.3", moments), self._matrix(f"{block}.5")
            pairs = zip(x, map(activate, spare), strict=True)
            if pool and block.endswith("2.block"):  # the last product is linear, so it can follow the average
                return torch.stack([pool(band).addmm_(pool(inner), matrix) for band, inner in pairs])
            moments = _moments(band.addmm_(inner, matrix) for band, inner in pairs)
        return x

    def _activation(self, name: str, moments: tuple[Tensor, Tensor]) -> Callable[[Tensor], Tensor]:
        """A group norm and SiLU."""
        mean, variance = moments
        scale = self._weights[f"{name}.weight"] * (variance + _GROUP_EPS).rsqrt()
        shift = self._weights[f"{name}.bias"] - mean * scale
        return lambda band: functional.silu(torch.addcmul(shift, band, scale), inplace=True)

    def _matrix(self, name: str) -> Tensor:
        return self._weights[f"{name}.weight"].flatten(1).T

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, ratio: int) -> Tensor:
        def project(x: Tensor, letter: str) -> Tensor:
            prefix, third = "cross_decode.cross_attn", "qk".index(letter)
            weight, bias = (
                self._weights[f"{prefix}.attention.in_proj_{p}"].chunk(3)[third] for p in ("weight", "bias")
            )
            return functional.linear(rms(x) * self._weights[f"{prefix}.norm_{letter}.weight"], weight, bias)

        def split(tile: Tensor) -> Tensor:
            return tile.reshape(1, tile.shape[0] * tile.shape[1], UPSAMPLER_HEADS, -1).transpose(1, 2)

        keys, out = project(keys, "k"), values.new_empty(*queries.shape[:2], values.shape[2])
        downs, acrosses = (_tiles(pixels, len(keys), ratio, self._device) for pixels in queries.shape[:2])
        for rows, cell_rows, row_bias in downs:
            band = project(queries[rows], "q")
            for cols, cell_cols, col_bias in acrosses:
                bias = (row_bias[:, None, :, None] + col_bias[None, :, None, :]).flatten(2).flatten(0, 1)
                tile, k, v = out[rows, cols], keys[cell_rows, cell_cols], values[cell_rows, cell_cols]
                attended, _ = rw.attend(split(band[:, cols]), split(k), split(v), mask=bias)
                tile.copy_(attended[0].transpose(0, 1).reshape(tile.shape))
        return out


def _tiles(pixels: int, cells: int, ratio: int, device: torch.device) -> list[tuple[slice, slice, Tensor]]:
    """Along one axis: some pixels, the cells that any of them sees, and a bias of -inf where one does not."""
    # A pixel sees the cells within a tenth of the canvas. In twentieths of a pixel, the edges are whole numbers.
    centres, reach, cell = 20 * torch.arange(pixels) + 10, 2 * cells * ratio, 20 * ratio
    starts = torch.arange(cells) * cell
    visible = (starts + cell > centres[:, None] - reach) & (starts < centres[:, None] + reach)
    bias, tiles = visible.float().log(), []
    for first in range(0, pixels, _TILE):
        span = slice(first, first + _TILE)
        seen = visible[span].any(0).nonzero()
        window = slice(int(seen[0]), int(seen[-1]) + 1)
        tiles.append((span, window, bias[span, window].to(device)))
    return tiles


def _moments(bands: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """For each channel, the mean and variance of its group over all the bands, which are of one size."""
    means, variances = [], []
    for band in bands:
        means.append(band.mean(0))
        variances.append((band - means[-1]).square_().mean(0))
    mean, variance = (torch.stack(each).view(len(each), _GROUPS, -1) for each in (means, variances))
    size = mean.shape[2]
    total = variance.mean((0, 2)) + mean.var((0, 2), correction=0)
    return mean.mean((0, 2)).repeat_interleave(size), total.repeat_interleave(size)


def _convolve(grid: Tensor, weight: Tensor, padding: int) -> Tensor:
    """For `[rows, cols, channels]`."""
    return functional.conv2d(grid[None].permute(0, 3, 1, 2), weight, padding=padding)[0].permute(1, 2, 0)

"""What cutting, printing, age and scanning do to a line."""

import io
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter
from torch import Tensor


def print_and_scan(ink: Image.Image, size: tuple[int, int], random: Random) -> Image.Image:
    """A grey scan of `size`, width first, from clean white ink on black."""
    noise, uniform, chance = np.random.default_rng(random.getrandbits(64)), random.uniform, random.random
    shape = ink.height, ink.width
    spread = torch.from_numpy(np.array(ink.filter(ImageFilter.BoxBlur(uniform(0.4, 1.1))))) / 255
    spread = _warp(spread, uniform(0.4, 1.35) * _field(noise, shape, 11, 2))
    # Cutting the blurred strokes at a low level thickens them, and at a high one thins them.
    level = uniform(0.19, 0.46) + uniform(0.01, 0.1) * _field(noise, shape, 9)[0]
    level *= min(1, float(spread.square().sum() / (spread.sum() + 1)) / 0.55)  # or fine strokes would all vanish
    printed = ((spread - level.clamp(min=0.08)) * uniform(2, 5) + 0.5).clamp(0, 1) * (spread * 12).clamp(max=1)
    printed *= (1 - uniform(0, 0.25) * _field(noise, shape, 40)[0].abs()).clamp(min=0.35)
    printed *= 0.85 + uniform(0, 0.22) * _field(noise, shape, 6)[0]
    if chance() < 0.3:  # the grain of the block, and specks
        grain = _field(noise, shape, 4)[0]
        printed = printed * (1 - (grain - uniform(0.6, 2)).clamp(0, 1)) + (-grain - uniform(2.2, 3.2)).clamp(0, 1)
    paper = uniform(150, 245)
    grey = paper * (1 - uniform(0.65, 1) * printed.clamp(max=1.1)) + uniform(0, 6) * _field(noise, shape, 30)[0]
    scan = Image.fromarray(grey.clamp(0, 255).byte().numpy())
    if chance() < 0.15:
        scan = scan.filter(ImageFilter.GaussianBlur(uniform(0.3, 1.3)))
    across = round(uniform(20, 30) if chance() < 0.7 else uniform(30, ink.width))
    scan = scan.resize((across, max(1, round(across * ink.height / ink.width))), Image.Resampling.LANCZOS)
    if chance() < 0.45:
        scan = scan.filter(ImageFilter.UnsharpMask(1, random.randint(20, 120), 0))
    levels = np.asarray(scan) + uniform(0.5, 8) * noise.standard_normal((scan.height, scan.width), np.float32)
    scan = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    if chance() < 0.5:
        scan.save(packed := io.BytesIO(), "JPEG", quality=random.randint(55, 95))
        scan = Image.open(packed)
    return scan.resize(size, Image.Resampling.BICUBIC)


def vary(ink: Tensor, height: int, random: Random) -> Tensor:
    """A real line as it might also have come out, at the top of a strip of `height` pixels."""
    noise, uniform = np.random.default_rng(random.getrandbits(64)), random.uniform
    width, longest = ink.shape[1], height / len(ink)
    stretch = uniform(min(0.9, longest), min(1.12, longest))
    ink = F.interpolate(ink[None, None], (min(height, round(len(ink) * stretch)), width), mode="bicubic")[0, 0]
    ink = F.pad(ink, (0, 0, 0, height - len(ink)))
    shift = uniform(0, 0.017) * width * _field(noise, ink.shape, width // 5, 2)
    shift[0] += uniform(-0.05, 0.05) * width + uniform(-0.08, 0.14) * (torch.arange(width) - width / 2)
    shift[1] += uniform(-0.05, 0.05) * (torch.arange(width) - width / 2)
    ink = _warp(ink, shift, "bicubic")
    blurred = F.avg_pool2d(ink[None], 3, 1, 1)[0]
    ink = ink.lerp(blurred, uniform(-0.6, 1))
    ink = ink.sign() * ink.abs() ** uniform(0.75, 1.35)
    ink = ink * (uniform(0.85, 1.15) + uniform(0, 0.15) * _field(noise, ink.shape, width // 2)[0])
    return ink + uniform(0, 0.05) * _field(noise, ink.shape, 2)[0]


def _field(noise: np.random.Generator, shape: tuple[int, ...], step: int, count: int = 1) -> Tensor:
    """Smooth noise, `[count, *shape]`, that changes over `step` pixels."""
    coarse = noise.standard_normal((1, count, shape[0] // step + 2, shape[1] // step + 2), np.float32)
    return F.interpolate(torch.from_numpy(coarse), shape, mode="bilinear")[0] * 1.4


def _warp(picture: Tensor, shift: Tensor, mode: str = "bilinear") -> Tensor:
    """`shift` is `[2, height, width]` in pixels, across and then down."""
    height, width = picture.shape
    across = (shift[0] + torch.arange(width) + 0.5) * (2 / width) - 1
    down = (shift[1] + torch.arange(height)[:, None] + 0.5) * (2 / height) - 1
    return F.grid_sample(picture[None, None], torch.stack((across, down), -1)[None], mode, align_corners=False)[0, 0]

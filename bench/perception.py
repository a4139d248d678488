"""Falcon Perception and Falcon OCR at the published sizes, with random weights, on a 1024 x 1024 image."""

import copy
import dataclasses
import json
import re
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

from bench.report import agree, heading, row
from ropewalk._timing import compare, duration
from ropewalk.apps.perception import TokenLimitWarning, load
from ropewalk.apps.perception.caches import Texts
from ropewalk.apps.perception.images import to_pixels
from tests.perception import checkpoints

NAMES = {"ocr": "OCR and 300M", "perception": "Perception"}
LAYERS = 2  # for prefill: all layers cost the same, and the plain version takes seconds for each
ANSWER = 10  # tokens: presence, and three objects
IMAGE = checkpoints.picture(1024, 1024)


@torch.inference_mode()
def perception():
    with tempfile.TemporaryDirectory() as root:
        folders = {variant: checkpoints.make(Path(root) / variant, variant, {}, endless=True) for variant in NAMES}
        heading("Falcon, float32", "model", "stage", "ropewalk", "plain", "rate", "machine's limit", "share")
        for variant, folder in folders.items():
            _stages(NAMES[variant], folder)
        if sys.platform != "linux":
            return print("\nMemory is measured on Linux only.")
        heading(
            f"Falcon, whole calls that give {ANSWER} tokens",
            "call",
            "first",
            "again on that image",
            "ratio",
            "peak memory",
        )
        for task, folder in zip(("ocr", "segment"), folders.values(), strict=True):
            program = f"from bench.perception import _whole; _whole({task!r}, {str(folder)!r})"
            first, second, peak = json.loads(subprocess.check_output([sys.executable, "-c", program]))
            row(task, duration(first), duration(second), f"{first / second:.0f}x", f"{peak / 1e9:.1f} GB")


def _stages(name, folder):
    model, (plain, encode) = load(folder, device="cpu"), checkpoints.plain_model(folder, torch.float32)
    pixels, text = to_pixels(IMAGE, 256, 1024), encode(checkpoints.finding("red car"))
    prompt, transformer = model._vocabulary.find_prompt("red car"), model._transformer
    cache, timings = _prefill(transformer, plain, pixels, text, prompt)
    _report(name, f"prefill, {LAYERS} layers", *timings, "GFLOP/s")
    _report(name, "decoding, a token", *_decoding(transformer, plain, cache), "GB/s")


def _prefill(transformer, plain, pixels, text, prompt):
    # As a model with masks, which cannot cut its last layer short: among so few, that would flatter it.
    config = dataclasses.replace(transformer.config, n_layers=LAYERS, tasks=("segment",))
    transformer, plain, results = copy.copy(transformer), copy.copy(plain), {}
    transformer.config, transformer.layers, plain.config = config, transformer.layers[:LAYERS], config

    def ours():
        results["cache"] = cache = transformer.read_image(pixels, lambda: None)
        return transformer.read_prompts([cache], [prompt])[0][0]

    start = time.perf_counter()
    hidden = plain.prefill(pixels, text)
    slow, last = time.perf_counter() - start, ours()
    agree("plain", (hidden[-1], hidden[plain.patches]), (last, results["cache"].hidden), 1e-3)
    tokens, weights = len(hidden), sum(each.numel() for layer in transformer.layers for each in layer)
    work = 2 * tokens * weights + 4 * LAYERS * tokens**2 * config.n_heads * config.head_dim

    a, b, out = torch.randn(3, 2048, 2048)
    times = compare({"ours": ours, "limit": lambda: torch.mm(a, b, out=out)}, rounds=3, block=0.2)
    return results["cache"], (times["ours"], slow, work, 2 * 2048**3 / times["limit"])


def _decoding(transformer, plain, cache):
    """Every layer, each with its own copy of the first layer's image keys and values."""
    config, (kv_heads, tokens, dim) = transformer.config, cache.values[0].shape
    keys = cache.keys[0].mT[:, :tokens] * dim**0.5
    values, cache = cache.values[0], cache._replace(keys=[], values=[])
    plain.time, plain.cache = -1, []
    for _ in transformer.layers:
        cache.append(keys, values)
        plain.cache.append((store := torch.empty(2, config.n_heads, config.max_seq_len, dim), tokens))
        store[0, :, :tokens], store[1, :, :tokens] = keys, values.repeat_interleave(config.n_heads // kv_heads, 0)
    texts = Texts([cache], [0], 0)
    calls = {
        "ours": lambda: transformer.logits(transformer.read_text(transformer.embed([[100]]), texts)),
        "plain": lambda: plain.w["output.weight"] @ plain.step(plain.w["tok_embeddings.weight"][100]),
    }
    for _ in range(3):
        agree("plain", [calls["plain"]()], [calls["ours"]()], 1e-2)
    read = [
        transformer.output,
        *[keys, values] * config.n_layers,
        *(each for layer in transformer.layers for each in layer),
    ]
    block = torch.ones(2**28)
    times = compare(calls | {"limit": block.sum}, rounds=5, block=0.2)
    return times["ours"], times["plain"], sum(each.nbytes for each in read), block.nbytes / times["limit"]


def _report(name, stage, ours, plain, work, limit, unit):
    rates = (f"{rate / 1e9:.0f} {unit}" for rate in (work / ours, limit))
    row(name, stage, duration(ours), f"{plain / ours:.2f}x", *rates, f"{work / ours / limit:.0%}")


def _whole(task, folder):
    """In a process of its own. The first call includes reading the image."""
    warnings.simplefilter("ignore", TokenLimitWarning)
    model, marks = load(folder, device="cpu"), [time.perf_counter()]
    image = model.encode(IMAGE)
    for request in ({"kind": "text"}, {"kind": "table"}) if task == "ocr" else ({"query": "red car"}, {"query": "the"}):
        answer = getattr(model, task)(image, max_tokens=ANSWER, **request)
        marks.append(time.perf_counter())
        if len(answer.tokens) != ANSWER or (task == "segment" and len(answer.objects) != 3):
            raise SystemExit(f"{task} gave {answer}, which is not the work to be timed")
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(json.dumps([marks[1] - marks[0], marks[2] - marks[1], peak]))

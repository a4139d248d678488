"""Grouped extension against the stock model, at four times its trained length."""

import copy

import torch
from transformers import DynamicCache

import ropewalk as rw
from bench.report import agree, heading, row
from ropewalk._timing import compare, duration

MODEL, LENGTH, CHUNK = "HuggingFaceTB/SmolLM2-135M-Instruct", 32_768, 512


def pair(model, layers):
    """The decoder's first layers, stock and extended. Every layer costs the same, whatever the tokens are."""
    stock = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    stock.config.num_hidden_layers, stock.model.layers = layers, stock.model.layers[:layers]
    extended = copy.deepcopy(stock, {id(weight): weight for weight in model.parameters()})
    rw.extend(extended, length=LENGTH)
    return stock, extended


def filled(config, tokens):
    cache, keys = DynamicCache(config=config), torch.randn(1, config.num_key_value_heads, tokens, config.head_dim)
    for layer in range(config.num_hidden_layers):
        cache.update(keys, keys, layer)
    return cache


def step(model, ids, cache):
    logits = model(ids, cache=cache, logits_to_keep=1).logits
    if cache is not None:
        cache.crop(-ids.shape[1])
    return logits


def times(models, ids, cache, rounds):
    calls = {name: lambda model=model: step(model, ids, cache) for name, model in zip("se", models, strict=True)}
    return torch.tensor(list(compare(calls, rounds, block=0.001).values()))


def report(label, stock, extended):
    row(label, duration(stock), duration(extended), f"{extended / stock:.2f}x")


@torch.no_grad()
def extension():
    model, _ = rw.hf.load(MODEL, device="cpu", dtype="float32")
    config, ids = model.config, torch.randint(1000, (1, LENGTH), generator=torch.Generator().manual_seed(0))
    whole, one_layer = pair(model, config.num_hidden_layers), pair(model, 1)
    agree("stock", step(whole[0], ids[:, :64], None), step(whole[1], ids[:, :64], None), 1e-3)
    cache = filled(one_layer[0].config, LENGTH - 8)
    decoded = rw.hf.prefill(one_layer[1], ids[:, :8], cache=copy.deepcopy(cache), chunk=1).logits
    agree("decoding", decoded, step(one_layer[1], ids[:, :8], cache), 1e-3)

    heading(f"Grouped extension of {MODEL} to {LENGTH:,} tokens, float32", "", "stock", "grouped", "time")
    report("prefill in one pass, one layer", *times(one_layer, ids, None, 1).tolist())
    starts = range(LENGTH // 16, LENGTH, LENGTH // 8)
    chunks = [times(one_layer, ids[:, :CHUNK], filled(one_layer[0].config, start), 3) for start in starts]
    report(f"a chunk of {CHUNK}, one layer, mean of {len(starts)} places", *torch.stack(chunks).mean(0).tolist())
    report("decoding the last token, whole model", *times(whole, ids[:, :1], filled(config, LENGTH - 1), 9).tolist())

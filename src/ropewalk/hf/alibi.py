"""Moves BLOOM, MPT and ALiBi Falcon onto `alibi_attention`.

transformers hands a four-dimensional mask to the layers untouched, so the model is given `[batch, 1, 1, keys]` and
builds no mask of its own. It is boolean, or else holds labels: tokens with the same label above 0 form one sequence.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from ropewalk._errors import UnsupportedModel
from ropewalk.attention._plain import softmax
from ropewalk.attention.alibi import alibi_attention, alibi_slopes
from ropewalk.hf.patching.changes import Changes, Methods
from ropewalk.hf.patching.report import Report
from ropewalk.kernels.geometry import table_dtype

_Result = tuple[Tensor, Tensor | None]  # the output, and the attention weights if they were asked for


def uses_alibi(model: nn.Module) -> bool:
    return bool(_decoders(model))


def correct(model: nn.Module, changes: Changes, report: Report) -> None:
    """Repair the faults of stock's dense bias, so that its outputs can serve as the baseline for `install`."""
    for family, decoder in _decoders(model):
        if family == "Falcon":
            report.note("Falcon's ALiBi bias is exact; stock transformers rounds it to bfloat16 in every dtype")
            for attention in _parts(decoder, family, "Attention"):
                changes.override(attention, _unrounded_bias)
        elif family == "Mpt" and (bias_max := decoder.config.attn_config.alibi_bias_max) != 8:
            report.note(f"the config's alibi_bias_max={bias_max} is followed; stock transformers always uses 8")
            changes.override(decoder, _configured_bias)


def install(model: nn.Module, changes: Changes, report: Report) -> None:
    for family, decoder in _decoders(model):
        if not getattr(decoder.config, "is_causal", True):
            raise UnsupportedModel(f"is_causal=False: {family}'s stock bias favours later tokens, which is not ALiBi")
        for methods, part in _FAMILIES[family].overrides:
            for module in _parts(decoder, family, part):
                changes.override(module, methods)
        for attention in _parts(decoder, family, "Attention"):
            changes.set(attention, "alibi_slopes", _slopes(decoder.config))
        changes.set(decoder, "use_alibi", False)  # Falcon's switch for its own bias
        report.patched[f"{family}Attention"] = "ALiBi by alibi_attention, with no tokens-by-tokens bias or mask"
        for owner in model.modules():
            if hasattr(owner, "generate") and getattr(owner, "transformer", None) is decoder:
                changes.set(owner, "create_masks_for_generate", _padding_mask)


def lift_limit(model: nn.Module, changes: Changes, length: int) -> None:
    """After `install`, on a model with configs of its own: record `length` in them, and refuse longer sequences."""
    for family, decoder in _decoders(model):
        changes.set(decoder, "alibi_length", length)
        if field := _FAMILIES[family].length_field:
            setattr(decoder.config, field, length)


def _decoders(model: nn.Module) -> list[tuple[str, Any]]:
    found = [(family, decoder) for family in _FAMILIES for decoder in _parts(model, family, "Model")]
    return [(family, decoder) for family, decoder in found if family != "Falcon" or decoder.config.alibi]


def _parts(model: nn.Module, family: str, part: str) -> list[Any]:
    """Found by name, so that no modeling file is imported."""
    stock = f"transformers.models.{family.lower()}.modeling_{family.lower()}", family + part
    kinds = {type(module) for module in model.modules()}
    kinds = {kind for kind in kinds if any((base.__module__, base.__name__) == stock for base in kind.__mro__)}
    return [module for module in model.modules() if type(module) in kinds]


def _slopes(config: Any) -> tuple[float, ...]:
    heads = config.num_attention_heads
    max_bias = config.attn_config.alibi_bias_max if hasattr(config, "attn_config") else 8
    slopes = alibi_slopes(heads, max_bias=max_bias, dtype=torch.float64, device="cpu")
    if getattr(config, "alibi", False):  # Falcon scales the bias along with the scores
        slopes /= (config.hidden_size // heads) ** 0.5
    return tuple(slopes.tolist())


def _padding_mask(*, attention_mask: Tensor | None, **_: Any) -> Tensor | None:
    """With a static cache, `generate` would build the full mask itself."""
    return attention_mask


def _unrounded_bias(stock: Any) -> dict[str, Any]:
    def forward(self: Any, hidden_states: Tensor, attention_mask: Tensor, **others: Any) -> _Result:
        visible = attention_mask > torch.finfo(attention_mask.dtype).min
        slopes = torch.tensor(_slopes(self.config), device=visible.device).view(-1, 1, 1)
        bias = slopes * (visible.cumsum(3) - visible.sum(3, keepdim=True))
        return stock.forward(self, hidden_states, bias.to(attention_mask).where(visible, attention_mask), **others)

    return {"forward": forward}


def _configured_bias(stock: Any) -> dict[str, Any]:
    def build(self: Any, heads: int, length: int, device: torch.device | None = None) -> Tensor:
        return stock.build_mpt_alibi_tensor(self, heads, length, self.config.attn_config.alibi_bias_max, device)

    return {"build_mpt_alibi_tensor": build}


def _with_key_mask(stock: Any, build: Callable[[Any, dict[str, Any], Tensor, int], Tensor]) -> Callable[..., Any]:
    names = list(inspect.signature(stock.forward).parameters)[1:]

    @functools.wraps(stock.forward)
    def forward(self: Any, *positional: Any, **inputs: Any) -> Any:
        inputs.update(zip(names, positional, strict=False))
        tokens = _first(inputs, "input_ids", "inputs_embeds")
        if tokens is not None:
            cache = _first(inputs, "cache", "past_key_values")
            keys = tokens.shape[1] + (0 if cache is None else int(cache.get_seq_length()))
            if keys > getattr(self, "alibi_length", keys):
                raise ValueError(
                    f"the sequence has {keys} tokens but the model was extended to length={self.alibi_length};"
                    " call rw.extend with a larger length"
                )
            inputs["attention_mask"] = build(self, inputs, tokens, keys)
        return stock.forward(self, **inputs)

    return forward


def _first(inputs: dict[str, Any], *names: str) -> Any:
    return next((inputs[name] for name in names if inputs.get(name) is not None), None)


def _visible(mask: Tensor | None, tokens: Tensor, keys: int) -> Tensor:
    if mask is None:
        return torch.ones(len(tokens), 1, 1, keys, dtype=torch.bool, device=tokens.device)
    if mask.ndim != 2 or len(mask) != len(tokens) or mask.shape[1] < keys:
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}; pass [batch, cached and new tokens] = {[len(tokens), keys]}"
        )
    return mask[:, None, None, :keys].to(tokens.device, torch.bool)


def _bloom_mask(decoder: Any, inputs: dict[str, Any], tokens: Tensor, keys: int) -> Tensor:
    """BLOOM and Falcon leave padding out of their distances, which matters when some lies between real tokens."""
    mask = inputs.get("attention_mask")
    visible = _visible(mask, tokens, keys)
    if mask is None:
        return visible
    stretches = (visible[..., 1:] > visible[..., :-1]).sum(3) + visible[..., 0]
    return visible.long() if (stretches > 1).any() else visible


def _falcon_mask(decoder: Any, inputs: dict[str, Any], tokens: Tensor, keys: int) -> Tensor:
    """As in stock: with neither a mask nor a cache, a jump in `position_ids` starts a packed sequence."""
    positions, use_cache = inputs.get("position_ids"), inputs.get("use_cache")
    use_cache = decoder.config.use_cache if use_cache is None else use_cache
    use_cache = use_cache and not (decoder.gradient_checkpointing and decoder.training)
    if positions is not None and not use_cache and _first(inputs, "attention_mask", "cache", "past_key_values") is None:
        starts = positions.diff(prepend=positions[:, :1]) != 1
        if starts[:, 1:].any():
            return starts.cumsum(1).expand(len(tokens), -1)[:, None, None]
    return _bloom_mask(decoder, inputs, tokens, keys)


def _mpt_mask(decoder: Any, inputs: dict[str, Any], tokens: Tensor, keys: int) -> Tensor:
    mask = inputs.get("attention_mask")
    if mask is not None and mask.ndim == 4:  # MPT alone takes the caller's full mask
        return (mask[..., :keys] == 0).expand(len(tokens), -1, tokens.shape[1], -1)
    return _visible(mask, tokens, keys)


def _bloom_model(stock: Any) -> dict[str, Any]:
    return {"forward": _with_key_mask(stock, _bloom_mask), "build_alibi_tensor": lambda *_, **__: None}


def _falcon_model(stock: Any) -> dict[str, Any]:
    return {"forward": _with_key_mask(stock, _falcon_mask)}


def _mpt_model(stock: Any) -> dict[str, Any]:
    return {"forward": _with_key_mask(stock, _mpt_mask), "build_mpt_alibi_tensor": lambda *_, **__: None}


def _bloom_attention(stock: Any) -> dict[str, Any]:
    def forward(
        self: Any,
        hidden_states: Tensor,
        residual: Tensor,
        alibi: None,
        attention_mask: Tensor,
        layer_past: Any = None,
        output_attentions: bool = False,
        **_: Any,
    ) -> _Result:
        q, k, v = self.query_key_value(hidden_states).unflatten(2, (self.num_heads, 3, -1)).permute(3, 0, 2, 1, 4)
        options = _Options(self.alibi_slopes, self.inv_norm_factor, self.attention_dropout.p, output_attentions)
        out, weights = _layer(self, q, k, v, layer_past, attention_mask, options)
        sliced = self.pretraining_tp > 1 and self.slow_but_exact  # stock then leaves out the projection's bias
        out = linear(out, self.dense.weight) if sliced else self.dense(out)
        return residual + dropout(out, self.hidden_dropout, self.training), weights

    return {"forward": forward}


def _falcon_attention(stock: Any) -> dict[str, Any]:
    def forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Tensor,
        layer_past: Any = None,
        output_attentions: bool = False,
        **_: Any,
    ) -> _Result:
        # All three of Falcon's layouts are groups of query heads, each followed by its key and its value.
        key_heads = self.num_kv_heads if self.new_decoder_architecture or self.multi_query else self.num_heads
        groups = self.query_key_value(hidden_states).unflatten(2, (key_heads, -1, self.head_dim))
        q, k, v = (x.transpose(1, 2) for x in (groups[:, :, :, :-2].flatten(2, 3), *groups[:, :, :, -2:].unbind(3)))
        options = _Options(self.alibi_slopes, self.scaling, self.attention_dropout, output_attentions)
        out, weights = _layer(self, q, k, v, layer_past, attention_mask, options)
        return self.dense(out), weights

    return {"forward": forward}


def _mpt_block(stock: Any) -> dict[str, Any]:
    def forward(self: Any, hidden_states: Tensor, position_bias: None, *args: Any, **others: Any) -> _Result:
        # The block does not pass `output_attentions` on, so that takes the place of the bias.
        return stock.forward(self, hidden_states, others.get("output_attentions", False), *args, **others)

    return {"forward": forward}


def _mpt_attention(stock: Any) -> dict[str, Any]:
    def forward(self: Any, hidden_states: Tensor, position_bias: bool, attention_mask: Tensor, cache: Any) -> _Result:
        mixed = self.Wqkv(hidden_states)
        if self.clip_qkv:
            mixed = mixed.clamp(-self.clip_qkv, self.clip_qkv)
        q, k, v = (x.transpose(1, 2) for x in mixed.unflatten(2, (3, self.n_heads, -1)).unbind(2))
        options = _Options(self.alibi_slopes, self.softmax_scale, self.attn_dropout_p, position_bias)
        out, weights = _layer(self, q, k, v, cache, attention_mask, options)
        return self.out_proj(out), weights

    return {"forward": forward}


class _Family(NamedTuple):
    overrides: list[tuple[Methods, str]]
    length_field: str | None


_FAMILIES = {
    "Bloom": _Family([(_bloom_model, "Model"), (_bloom_attention, "Attention")], None),
    "Falcon": _Family([(_falcon_model, "Model"), (_falcon_attention, "Attention")], "max_position_embeddings"),
    "Mpt": _Family([(_mpt_model, "Model"), (_mpt_block, "Block"), (_mpt_attention, "Attention")], "max_seq_len"),
}


class _Options(NamedTuple):
    slopes: tuple[float, ...]
    scale: float
    dropout: float
    weights: bool


def _layer(module: Any, q: Tensor, k: Tensor, v: Tensor, cache: Any, mask: Tensor, options: _Options) -> _Result:
    if cache is not None:  # a static cache returns its empty places too
        k, v = (x[:, :, : mask.shape[3]] for x in cache.update(k, v, module.layer_idx))
    attention = _one_sequence if mask.dtype == torch.bool else _by_label
    out, weights = attention(q, k, v, mask, options if module.training else options._replace(dropout=0.0))
    return out.transpose(1, 2).flatten(2), weights


def _one_sequence(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: _Options) -> _Result:
    keys_only = mask.shape[1] == mask.shape[2] == 1
    if keys_only and not options.weights and not options.dropout:
        return alibi_attention(q, k, v, slopes=options.slopes, key_mask=mask[:, 0, 0], scale=options.scale), None
    # Returning the weights, dropping some of them and a caller's full mask all need the whole matrix.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    positions = torch.arange(k.shape[2], device=q.device)
    ahead = positions - positions[-q.shape[2] :, None]
    slopes = torch.tensor(options.slopes, dtype=table_dtype(q.dtype), device=q.device).view(-1, 1, 1)
    scores = (q * options.scale) @ k.mT + slopes * ahead
    weights = softmax(scores.where(mask & (ahead <= 0) if keys_only else mask, -torch.inf), 3)[0].to(v.dtype)
    weights = dropout(weights, options.dropout)
    return weights @ v, weights


def _by_label(q: Tensor, k: Tensor, v: Tensor, labels: Tensor, options: _Options) -> _Result:
    past = k.shape[2] - q.shape[2]
    out = q.new_zeros(q.shape)
    weights = q.new_zeros(*q.shape[:3], k.shape[2]) if options.weights else None
    for row, labelled in enumerate(labels[:, 0, 0]):
        for label in sorted(set(labelled[past:].tolist()) - {0}):
            keys = (labelled == label).nonzero()[:, 0]
            queries = keys[keys >= past] - past
            sequence = q[row, None, :, queries], k[row, None, :, keys], v[row, None, :, keys]
            part, part_weights = _one_sequence(*sequence, _visible(None, keys[None], len(keys)), options)
            out[row, :, queries] = part[0].to(out.dtype)
            if weights is not None and part_weights is not None:
                weights[row, :, queries[:, None], keys] = part_weights[0].to(weights.dtype)
    return out, weights

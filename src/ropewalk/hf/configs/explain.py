"""What a config's positions do: as data, and in plain words."""

import dataclasses
import math
from typing import Any

from ropewalk.hf.configs.conflicts import conflicts
from ropewalk.hf.configs.families import FAMILIES, Config
from ropewalk.hf.configs.layers import Backwards, Group, read_groups, spans
from ropewalk.hf.configs.sources import NotRotary, text_config
from ropewalk.rotary.scalings import DynamicNTK, geometric

Report = dict[str, Any]

_AXES = {1: [], 2: ["row", "column"], 3: ["t", "h", "w"]}


def explain(file: dict[str, Any]) -> Report:
    """A report on the contents of a config file, fit for JSON."""
    try:
        text = text_config(file)
    except NotRotary as other:
        return {"model_type": other.model_type, "scheme": other.scheme, "encodings": [], "contradictions": []}
    groups = read_groups(text)
    encodings = [_encoding(group, text) for group in groups if group.rope]
    return {
        "model_type": file["model_type"],
        "text_model_type": text.model_type,
        "scheme": encodings[0]["scheme"] if encodings else "no rotation",
        "layers": text.num_hidden_layers,
        "layers_without_rotation": next((group.layers for group in groups if not group.rope), []),
        "encodings": encodings,
        "contradictions": conflicts(file, text, groups),
    }


def _encoding(group: Group, text: Config) -> Report:
    rope = group.rope
    assert rope is not None
    scaling = rope.scaling.scaling if isinstance(rope.scaling, Backwards) else rope.scaling
    length = getattr(text, "max_position_embeddings", None)
    trained = getattr(scaling, "original_length", length)
    if isinstance(scaling, DynamicNTK):  # whose max_position_embeddings is the trained length
        length = round(scaling.factor * scaling.original_length)
    fixed = rope.at_length(length or 1)
    before, after = geometric(rope.theta, rope.pairs).tolist(), fixed.frequencies.sum(-1).abs().tolist()
    before = [old if new else 0.0 for old, new in zip(before, after, strict=True)]
    return {
        "layers": group.layers,
        "scheme": "RoPE" if rope.axes == 1 else "MRoPE",
        **{name: getattr(rope, name) for name in ("head_dim", "rotary_dim", "rotary_offset", "pairing", "theta")},
        "backwards": isinstance(rope.scaling, Backwards),
        "axes": _AXES[rope.axes],
        "allocation": FAMILIES[text.model_type].allocation,
        "axis_of_pair": list(rope.axis_of_pair),
        "scaling": {"type": type(scaling).__name__, **vars(scaling)} if dataclasses.is_dataclass(scaling) else None,
        "depends_on_length": rope.needs_length,
        "amplitude": fixed.amplitude,
        "score_scale": fixed.score_scale,
        "trained_length": trained,
        "length": length,
        "unscaled_frequencies": before,
        "frequencies": after,
        "slow_pairs": _slow(before, trained),
        "slow_pairs_after_scaling": _slow(after, length),
    }


def _slow(frequencies: list[float], length: int | None) -> int | None:
    return sum(frequency * length < math.tau for frequency in frequencies) if length else None


def in_words(report: Report) -> str:
    if "layers" not in report:
        return f"{report['model_type']} uses {report['scheme']}, not a rotation."
    kind, text = report["model_type"], report["text_model_type"]
    lines = [f"{kind}, {report['layers']} layers" + f" of {text}" * (text != kind)]
    for encoding in report["encodings"]:
        lines += ["", layers_title(encoding["layers"], report["layers"])]
        lines += [f"  {label:<12}{words}" for label, words in _describe(encoding).items()]
    if report["layers_without_rotation"]:
        lines += ["", layers_title(report["layers_without_rotation"], report["layers"]), "  no rotation"]
    lines += ["", "Contradictions", *[f"  {each}" for each in report["contradictions"] or ["none found"]]]
    return "\n".join(lines)


def layers_title(layers: list[int], total: int) -> str:
    return "All layers" if len(layers) == total else f"Layer{'s' * (len(layers) > 1)} {spans(layers)}"


def _describe(encoding: Report) -> dict[str, str]:
    first, width, head_dim = encoding["rotary_offset"], encoding["rotary_dim"], encoding["head_dim"]
    channels = f"all {width} channels" if width == head_dim else f"channels {first}-{first + width - 1} of {head_dim}"
    partners = f"channel i with i + {width // 2}" if encoding["pairing"] == "half" else "channel 2i with 2i + 1"
    rows = {
        "scheme": f"{encoding['scheme']} on {channels}" + ", turning backwards" * encoding["backwards"],
        "pairing": f"{encoding['pairing']}: {partners}",
    }
    if encoding["axes"]:
        counts = [f"{encoding['axis_of_pair'].count(axis)} follow {name}" for axis, name in enumerate(encoding["axes"])]
        rows["axes"] = f"{encoding['allocation']}: of the pairs, {', '.join(counts)}"
    rows |= {"base": f"{encoding['theta']:,.10g}", "scaling": _scaling(encoding)}
    if encoding["amplitude"] != 1:
        rows["amplitude"] = f"q and k are each multiplied by {encoding['amplitude']:.4f}"
    if encoding["score_scale"] != 1:
        rows["softmax"] = f"its scale is multiplied by {encoding['score_scale']:.4f}"
    trained, length = encoding["trained_length"], encoding["length"]
    if not (trained and length):
        return rows | {"length": "not stated"}
    rows["length"] = f"{trained:,} tokens" + f" before scaling, {length:,} with it" * (length != trained)
    rows["slow pairs"] = f"{encoding['slow_pairs']} of {width // 2} never complete a turn within {trained:,} tokens"
    if encoding["scaling"] and (length, encoding["slow_pairs_after_scaling"]) != (trained, encoding["slow_pairs"]):
        rows["slow pairs"] += f"; once scaled, {encoding['slow_pairs_after_scaling']} within {length:,}"
    return rows


def _scaling(encoding: Report) -> str:
    scaling = encoding["scaling"]
    if not scaling:
        return "none"
    ratios = [
        old / new for old, new in zip(encoding["unscaled_frequencies"], encoding["frequencies"], strict=True) if new
    ]
    changed = [ratio for ratio in ratios if not math.isclose(ratio, 1)]
    effects = [f"{len(ratios) - len(changed)} unchanged"]
    if changed:
        ends = dict.fromkeys(f"{ratio:.3g}" for ratio in (min(changed), max(changed)))
        effects.append(f"{len(changed)} slowed {' to '.join(ends)} times")
    if still := len(encoding["frequencies"]) - len(ratios):
        effects.append(f"{still} that never turn")
    when = f", at {encoding['length']:,} tokens" if encoding["depends_on_length"] else ""
    return f"{scaling['type']}, factor {scaling['factor']:g}{when}; of the pairs, {', '.join(effects)}"

"""The three variants: their sizes, what each can do, and the tensors that their checkpoints hold."""

from dataclasses import dataclass, fields
from typing import Any

from ropewalk._checks import positive, whole

PATCH = 16  # pixels on a side
UPSAMPLER_WIDTH, UPSAMPLER_HEADS = 128, 4

Shapes = dict[str, tuple[int, ...]]

_SMALL = {"dim": 768, "n_layers": 22, "head_dim": 64, "ffn_dim": 2304}
_FIXED = {"spatial_patch_size": PATCH, "temporal_patch_size": 1, "channel_size": 3}
_MULTIPLES = {"head_dim": 4, "segm_out_dim": UPSAMPLER_HEADS} | {
    f"{head}_{part}_dim": 2 for head in ("coord", "size") for part in ("enc", "out")
}
_NEEDS = {
    "detect": "finds no objects; use Falcon-Perception or Falcon-Perception-300M",
    "segment": "has no masks; use Falcon-Perception",
    "ocr": "reads no text; use Falcon-OCR",
}


@dataclass(frozen=True)
class Config:
    """The keys of config.json. The defaults are Falcon-Perception's."""

    tasks: tuple[str, ...]
    dim: int = 1024
    n_layers: int = 28
    n_heads: int = 16
    n_kv_heads: int = 8
    head_dim: int = 128
    ffn_dim: int = 3072
    vocab_size: int = 65536
    max_seq_len: int = 8192
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-5
    coord_enc_dim: int = 512
    coord_dec_dim: int = 8192
    coord_out_dim: int = 2048
    size_enc_dim: int = 512
    size_dec_dim: int = 8192
    size_out_dim: int = 2048
    segm_out_dim: int = 256
    num_segm_layers: int = 3

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> "Config":
        """Sizes that `settings` lacks are those of the published variant.

        >>> config = Config.from_dict({"do_segmentation": False})
        >>> config.tasks, config.n_layers
        (('detect',), 22)
        """
        tasks: tuple[str, ...] = ("detect", "segment")
        if "FalconOCRForCausalLM" in (settings.get("architectures") or ()):
            tasks = ("ocr",)
        elif not settings.get("do_segmentation", True):
            tasks = ("detect",)
        settings = ({} if "segment" in tasks else _SMALL) | {k: v for k, v in settings.items() if v is not None}
        for key, value in _FIXED.items():
            if settings.get(key, value) != value:
                raise ValueError(f"{key}={settings[key]!r} must be {value}")
        sizes: dict[str, Any] = {
            field.name: (whole if field.type is int else positive)(field.name, settings[field.name])
            for field in fields(cls)[1:]
            if field.name in settings
        }
        config = cls(tasks, **sizes)
        for key, step in (_MULTIPLES | {"n_heads": config.n_kv_heads}).items():
            if getattr(config, key) % step:
                raise ValueError(f"{key}={getattr(config, key)} must be a multiple of {step}")
        return config

    def require(self, task: str) -> None:
        if task not in self.tasks:
            raise ValueError(f"this model {_NEEDS[task]}, or {' or '.join(self.tasks)} with this one")

    def shapes(self) -> Shapes:
        """Every tensor of the checkpoint."""
        dim, heads, head_dim = self.dim, self.n_heads, self.head_dim
        shapes: Shapes = {
            "tok_embeddings.weight": (self.vocab_size, dim),
            "output.weight": (self.vocab_size, dim),
            "img_projector.weight": (dim, PATCH * PATCH * 3),
            "norm.weight": (dim,),
            "freqs_cis_golden": (heads, head_dim // 4, 2),
        }
        for layer in range(self.n_layers):
            shapes |= {
                f"layers.{layer}.attention.wqkv.weight": ((heads + 2 * self.n_kv_heads) * head_dim, dim),
                f"layers.{layer}.attention.wo.weight": (dim, heads * head_dim),
                f"layers.{layer}.attention.sinks": (heads,),
                f"layers.{layer}.feed_forward.w13.weight": (2 * self.ffn_dim, dim),
                f"layers.{layer}.feed_forward.w2.weight": (dim, self.ffn_dim),
            }
        for head in ("coord", "size") if "detect" in self.tasks else ():
            waves, hidden, bins = (getattr(self, f"{head}_{part}_dim") for part in ("enc", "dec", "out"))
            shapes |= {
                f"{head}_encoder.embed.weight": (waves // 2, 2),
                f"{head}_encoder.transform.weight": (dim, waves),
                f"{head}_decoder.w1.weight": (hidden, dim),
                f"{head}_decoder.w2.weight": (bins, hidden),
            }
        if "segment" in self.tasks:
            for layer in range(self.num_segm_layers - 1):
                shapes |= {f"proj_segm.layers.{layer}.weight": (dim, dim), f"proj_segm.layers.{layer}.bias": (dim,)}
            shapes |= {
                "proj_segm.pixel_layer.weight": (self.segm_out_dim, dim),
                "conv_segm.weight": (self.segm_out_dim, dim, 3, 3),
                "conv_segm.bias": (self.segm_out_dim,),
            }
            shapes |= {f"itok_upsampler.{name}": shape for name, shape in _upsampler_shapes().items()}
        return shapes


def _upsampler_shapes() -> Shapes:
    width = UPSAMPLER_WIDTH
    shapes: Shapes = {
        "image_encoder.0.weight": (width, 3, 1, 1),
        "query_encoder.0.weight": (width, width, 1, 1),
        "key_encoder.0.weight": (width, width, 1, 1),
        "key_features_encoder.0.basis": (width, 1, 5, 5),
        "aggregation.0.weight": (width, 2 * width, 3, 3),
    }
    for block in [f"{name.partition('.')[0]}.{number}.block" for name in shapes for number in (1, 2)]:
        shapes |= {f"{block}.{norm}.{part}": (width,) for norm in (0, 3) for part in ("weight", "bias")}
        shapes |= {f"{block}.{convolution}.weight": (width, width, 1, 1) for convolution in (2, 5)}
    return shapes | {
        "rope.freqs": (2, width),
        "cross_decode.conv2d.weight": (width, width, 3, 3),
        "cross_decode.cross_attn.norm_q.weight": (width,),
        "cross_decode.cross_attn.norm_k.weight": (width,),
        "cross_decode.cross_attn.attention.in_proj_weight": (3 * width, width),
        "cross_decode.cross_attn.attention.in_proj_bias": (3 * width,),
    }

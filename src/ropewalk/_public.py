"""The names of `import ropewalk`."""

from ropewalk._errors import UnsupportedModel
from ropewalk.attention.alibi import alibi_attention, alibi_slopes
from ropewalk.attention.blocks import attend, merge
from ropewalk.kernels.routing import backend
from ropewalk.positions.batches import batch_layout
from ropewalk.positions.grids import grid
from ropewalk.positions.layouts import Layout, layout, packed_layout
from ropewalk.positions.segments import Image, Text, Video
from ropewalk.positions.sinusoids import sinusoidal
from ropewalk.rotary.encoding import Rotary
from ropewalk.rotary.phases import Phases
from ropewalk.rotary.scalings import NTK, DynamicNTK, Linear, Llama3, LongRoPE, Scaling, YaRN
from ropewalk.rotary.schemes import axial, concat, golden_gate, mrope, rope

__all__ = [
    "NTK",
    "DynamicNTK",
    "Image",
    "Layout",
    "Linear",
    "Llama3",
    "LongRoPE",
    "Phases",
    "Rotary",
    "Scaling",
    "Text",
    "UnsupportedModel",
    "Video",
    "YaRN",
    "alibi_attention",
    "alibi_slopes",
    "attend",
    "axial",
    "backend",
    "batch_layout",
    "concat",
    "golden_gate",
    "grid",
    "layout",
    "merge",
    "mrope",
    "packed_layout",
    "rope",
    "sinusoidal",
]

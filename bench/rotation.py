"""1D RoPE: forward, in place, and forward with backward."""

from typing import NamedTuple

import torch
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb as partial_rotation
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb as full_rotation

import ropewalk as rw
from bench import peers
from bench.report import agree, heading, race


class Case(NamedTuple):
    batch: int
    tokens: int
    q_heads: int
    k_heads: int
    dim: int
    dtype: torch.dtype = torch.float32
    transposed: bool = True  # views of [batch, tokens, heads, dim], as a projection gives them
    rotary_dim: int | None = None

    def __str__(self):
        dim = f"{self.rotary_dim} of {self.dim}" if self.rotary_dim else self.dim
        dtype, dense = str(self.dtype).removeprefix("torch."), "" if self.transposed else ", dense"
        return f"{self.batch} x {self.tokens:,}, {self.q_heads}+{self.k_heads}, {dim}, {dtype}{dense}"

    @property
    def tolerance(self):
        return max(16 * torch.finfo(self.dtype).eps, 1e-5)

    def tensors(self, device="cpu"):
        shapes = [(self.batch, self.tokens, heads, self.dim) for heads in (self.q_heads, self.k_heads)]
        views = [torch.randn(shape, dtype=self.dtype, device=device).transpose(1, 2) for shape in shapes]
        return views if self.transposed else [x.contiguous() for x in views]

    def rope(self, pairing="half"):
        return rw.rope(self.dim, rotary_dim=self.rotary_dim, pairing=pairing)

    def phases(self, pairing="half", device="cpu"):
        return self.rope(pairing).phases(torch.arange(self.tokens, device=device), dtype=self.dtype)

    @property
    def stock(self):
        return partial_rotation if self.rotary_dim else full_rotation


COLUMNS = ("batch x tokens, q+k heads, dim", "ropewalk")
CASES = [
    Case(1, 1, 32, 8, 128),
    Case(1, 1, 9, 3, 64),
    Case(1, 1, 32, 8, 128, torch.bfloat16),
    Case(16, 1, 32, 8, 128),
    Case(1, 128, 9, 3, 64),
    Case(1, 128, 32, 8, 128),
    Case(1, 512, 9, 3, 64),
    Case(1, 512, 32, 8, 128, torch.bfloat16),
    Case(1, 512, 32, 8, 128, torch.float16),
    Case(1, 512, 32, 8, 128, torch.float64),
    Case(3, 333, 7, 1, 72),
    Case(4, 500, 5, 5, 80, rotary_dim=32),
    Case(2, 2048, 14, 2, 64, transposed=False),
    Case(1, 8192, 32, 8, 128),
    Case(1, 8192, 32, 8, 128, torch.bfloat16, transposed=False),
    Case(1, 131_072, 9, 3, 64, transposed=False),
]


def forward():
    others = ("transformers", "compiled", "onnxruntime", "rotary-embedding-torch", "`clone`", "`copy_`")
    heading("Forward", *COLUMNS, *others)
    for case in CASES:
        _forward(case)


def _forward(case):
    (q, k), phases = case.tensors(), case.phases()
    tables, fused, spare = peers.doubled(phases, case.dtype), peers.compiled(case.stock), (q.clone(), k.clone())
    others = {
        "transformers": lambda: case.stock(q, k, *tables),
        "compiled": lambda: fused(q, k, *tables),
        "onnxruntime": peers.onnx_rotation(q, k, phases),
        "rotary-embedding-torch": peers.lucidrains_rotation(q, k, case.rope().frequencies),
        "clone": lambda: (q.clone(), k.clone()),
        "copy_": lambda: (spare[0].copy_(q), spare[1].copy_(k)),
    }
    expected = phases.rotate(q, k)
    for name in ("transformers", "compiled"):
        agree(name, others[name](), expected, case.tolerance)
    if others["onnxruntime"]:
        in_memory_order = [x.transpose(1, 2) if case.transposed else x for x in expected]
        agree("onnxruntime", others["onnxruntime"](), in_memory_order, case.tolerance)
    expected = case.phases("adjacent").rotate(q, k)
    agree("rotary-embedding-torch", others["rotary-embedding-torch"](), expected, case.tolerance)
    race(str(case), lambda: phases.rotate(q, k), others)


def in_place():
    heading("In place", *COLUMNS, "`mul_`")
    for case in CASES:
        _in_place(case)


def _in_place(case):
    (q, k), phases = case.tensors(), case.phases()
    expected = case.stock(q, k, *peers.doubled(phases, case.dtype))
    agree("transformers", expected, phases.rotate_(q, k), case.tolerance)
    race(str(case), lambda: phases.rotate_(q, k), {"mul_": lambda: (q.mul_(-1.0), k.mul_(-1.0))})


def training():
    heading("Forward and backward", *COLUMNS, "transformers", "compiled")
    for case in CASES:
        if case.tokens > 1 and case.dtype in (torch.float32, torch.bfloat16):
            _training(case)


def backward_step(inputs, gradients):
    """Makes calls that run a rotation of `inputs` forward and backward."""
    return lambda rotation, *tables: lambda: torch.autograd.grad(rotation(*inputs, *tables), inputs, gradients)


def _training(case):
    step, phases = backward_step([x.requires_grad_() for x in case.tensors()], case.tensors()), case.phases()
    tables, fused = peers.doubled(phases, case.dtype), peers.compiled(case.stock)
    others = {"transformers": step(case.stock, *tables), "compiled": step(fused, *tables)}
    for name, call in others.items():
        agree(name, call(), step(phases.rotate)(), case.tolerance)
    race(str(case), step(phases.rotate), others)

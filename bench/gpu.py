"""The Triton kernel beside Liger-Kernel, torch.compile, eager PyTorch and a device copy."""

from importlib.util import find_spec

import torch

from bench import peers
from bench.positions import table_rows
from bench.report import agree, heading, race
from bench.rotation import COLUMNS, Case, backward_step
from bench.schemes import complex_recipe, falcon

DEVICE = "cuda"
CASES = [
    Case(1, 1, 32, 8, 128, torch.bfloat16),
    Case(64, 1, 32, 8, 128, torch.bfloat16),
    Case(1, 512, 9, 3, 64, torch.bfloat16),
    Case(4, 2048, 32, 8, 128, torch.bfloat16),
    Case(4, 2048, 32, 8, 128, torch.float32),
    Case(4, 2048, 32, 8, 128, torch.bfloat16, transposed=False),
    Case(1, 131_072, 32, 8, 128, torch.bfloat16),
]
FALCON_SIDES = (0, 16, 62, 126)


def gpu():
    if not torch.cuda.is_available():
        return print("\nThere is no CUDA device, so the GPU benchmark did not run.")
    liger = None
    if find_spec("liger_kernel"):
        from liger_kernel.transformers.rope import liger_rotary_pos_emb as liger
    print(f"\n{torch.cuda.get_device_name()}" + ("" if liger else "; for its columns, pip install liger-kernel"))
    # A copy's time over ours is the share of its bandwidth that we reach.
    heading("GPU: forward", *COLUMNS, "transformers", "compiled", "`copy_`")
    for case in CASES:
        _forward(case)
    heading("GPU: in place, as Liger works", *COLUMNS, "Liger")
    for case in CASES:
        _in_place(case, liger)
    heading("GPU: forward and backward", *COLUMNS, "transformers", "compiled", "Liger")
    for case in CASES:
        if case.tokens > 1:
            _training(case, liger)
    heading("GPU: Falcon's 3D RoPE", "scheme, tokens, q+k heads, dim", "ropewalk", "usual code", "compiled", "`copy_`")
    for side in FALCON_SIDES:
        label, phases, arguments = falcon(side, torch.bfloat16, DEVICE)
        _against(label, phases, complex_recipe, arguments, token_dim=1)
    heading("GPU: tables", "`phases`: scheme, tokens; dim 128", "ropewalk", "transformers")
    table_rows(DEVICE)


def _inputs(case):
    phases = case.phases(device=DEVICE)
    return case.tensors(DEVICE), phases, peers.doubled(phases, case.dtype)


def _against(label, phases, recipe, arguments, token_dim=None):
    q, k = arguments[:2]
    fused, spare = peers.compiled(recipe), (q.clone(), k.clone())
    others = {"eager": lambda: recipe(*arguments), "compiled": lambda: fused(*arguments)}
    for name, call in others.items():
        agree(name, call(), phases.rotate(q, k, token_dim=token_dim), 16 * torch.finfo(q.dtype).eps)
    others["copy_"] = lambda: (spare[0].copy_(q), spare[1].copy_(k))
    race(label, lambda: phases.rotate(q, k, token_dim=token_dim), others)


def _forward(case):
    tensors, phases, tables = _inputs(case)
    _against(str(case), phases, case.stock, (*tensors, *tables))


def _in_place(case, liger):
    (q, k), phases, tables = _inputs(case)
    expected = case.stock(q, k, *tables)
    agree("transformers", expected, phases.rotate_(q.clone(), k.clone()), case.tolerance)
    if liger:
        agree("Liger", liger(q.clone(), k.clone(), *tables)[:2], expected, case.tolerance)
    race(str(case), lambda: phases.rotate_(q, k), {"Liger": liger and (lambda: liger(q, k, *tables))})


def _training(case, liger):
    tensors, phases, tables = _inputs(case)
    step = backward_step([x.requires_grad_() for x in tensors], case.tensors(DEVICE))
    others = {"eager": step(case.stock, *tables), "compiled": step(peers.compiled(case.stock), *tables)}
    others["Liger"] = liger and step(liger, *tables)
    for name, call in others.items():
        if call:
            expected = step(phases.rotate)()  # first, since Liger overwrites the gradients that it is given
            agree(name, call(), expected, case.tolerance)
    race(str(case), step(phases.rotate), others)

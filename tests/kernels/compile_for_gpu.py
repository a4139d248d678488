"""Makes public calls with Triton's compiler on and a stand-in for the driver, and prints what would have been launched.

Run by test_triton.py as `python -m tests.kernels.compile_for_gpu CAPABILITY...`. No kernel runs.
"""

import json
import sys
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import ropewalk as rw
from ropewalk.kernels import plans
from ropewalk.kernels.gpu import launcher, programs, tables


class Driver:
    def __init__(self, capability):
        self.capability, self.launches = capability, {}
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 99 << 10},
            load_binary=lambda name, cubin, shared, device: (1, cubin, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return None  # the index of the CPU

    def get_current_stream(self, device):
        return 7

    def launcher_cls(self, source, metadata):
        def record(x, y, z, stream, cubin, packed, described, enter, leave, *arguments):
            assert len(arguments) == len(source.signature)
            values = tree_map_only(torch.Tensor, torch.Tensor.data_ptr, arguments)
            direct = not isinstance(arguments[0], torch.Tensor)
            launch = {"kernel": metadata.hash, "direct": direct, "call": [x, y, z, stream, *values]}
            self.launches.setdefault(metadata.name, []).append(launch)

        return record


def calls(capability):
    def heads(tokens, *counts, dim=128, dtype=torch.bfloat16):
        return [torch.ones(2, tokens, count, dim, dtype=dtype).transpose(1, 2) for count in counts]

    plain, falcon = rw.rope(128), rw.Rotary(torch.ones(16, 64, 1), pairing="adjacent", learnable=True)
    at = torch.arange(48)
    yield "bfloat16", lambda: plain(*heads(48, 32, 8), at)
    yield "other lengths", lambda: [plain(*heads(tokens, 32, 8), at[:tokens]) for tokens in (1, 7, 16)]
    yield "float32 dense", lambda: plain(*(x.contiguous() for x in heads(48, 9, 3, dtype=torch.float32)), at)
    yield "float16 partial", lambda: rw.rope(80, rotary_dim=32)(*heads(48, 5, 5, dim=80, dtype=torch.float16), at)
    yield "per head with gradient", lambda: falcon(*heads(48, 16, 16), at)[0].backward(heads(48, 16)[0])
    yield "odd", lambda: rw.rope(9, rotary_dim=6, rotary_offset=1)(heads(48, 3, dim=18)[0].double()[..., ::2], at)
    (q, k), phases = heads(48, 32, 8), plain.phases(at)
    shifted = torch.frombuffer(bytearray(q.nbytes + 2), dtype=q.dtype, offset=2).as_strided(q.shape, q.stride())
    yield "in place twice, then misaligned", lambda: [phases.rotate_(x, k) for x in (q, q, shifted)]
    if capability != 80:  # each takes seconds to compile
        return
    q, k, v = (x.requires_grad_() for x in heads(1100, 4, 2, 2))
    yield "alibi", lambda: rw.alibi_attention(q, k, v, key_mask=torch.ones(2, 1100, dtype=torch.bool)).backward(q)


def report(capability):
    driver.set_active(stand_in := Driver(capability))
    kernels, found = (programs.rotate, programs.table_gradient, programs.table), {}
    plans._plans.clear()
    tables._bound.cache_clear()
    for kernel in kernels:
        kernel.device_caches.clear()
    with rw.backend("triton"):
        for name, call in calls(capability):
            stand_in.launches = found[name] = {}
            call()
    built = [each for kernel in kernels for each in kernel.device_caches[None][0].values()]
    return {"launches": found, "ptx": {each.hash: each.asm["ptx"] for each in built if each.asm["cubin"]}}


if __name__ == "__main__":
    try:
        with rw.backend("triton"):
            refusal = repr(rw.rope(2)(torch.ones(1, 1, 1, 2), [1]))
    except ValueError as error:
        refusal = str(error)
    launcher.DEVICE_TYPE = "cpu"
    print(json.dumps({"refusal": refusal, **{each: report(int(each)) for each in sys.argv[1:]}}))

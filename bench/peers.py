"""The other implementations, each given ready tables so that only the rotation is timed."""

import onnxruntime
import torch
from onnx import helper
from rotary_embedding_torch import apply_rotary_emb


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def doubled(phases, dtype):
    """transformers' tables, `[batch, tokens, rotary_dim]`."""
    return [torch.cat((half, half), -1)[:, :, 0].to(dtype) for half in phases.cos_sin()]


def onnx_rotation(q, k, phases):
    """onnxruntime's RotaryEmbedding on q and k in one session; its outputs are laid out as the inputs' memory is."""
    if q.dtype not in (torch.float32, torch.float16):
        return None
    cos, sin = (half[0, :, 0].to(q.dtype).contiguous() for half in phases.cos_sin())
    feed = {"cos": cos, "sin": sin, "ids": torch.arange(q.shape[2]).expand(q.shape[0], -1).contiguous()}
    nodes = []
    for name, x in (("q", q), ("k", k)):
        feed[name] = x if x.is_contiguous() else x.transpose(1, 2).flatten(2)
        options = {"num_heads": x.shape[1], "rotary_embedding_dim": 2 * cos.shape[1]}
        nodes.append(helper.make_node("RotaryEmbedding", [name, "cos", "sin", "ids"], [f"{name}_out"], **options))
    feed = {name: value.numpy() for name, value in feed.items()}

    def described(name, like):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), like.shape)

    inputs, outputs = [described(*item) for item in feed.items()], [described(f"{n}_out", feed[n]) for n in "qk"]
    graph = helper.make_graph(nodes, "rotation", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feed)


def lucidrains_rotation(q, k, frequencies):
    """rotary-embedding-torch, which pairs adjacent channels and takes angles."""
    angles = (torch.arange(q.shape[2])[:, None] * frequencies[:, 0]).remainder(2 * torch.pi)
    angles = angles.float().repeat_interleave(2, -1)
    return lambda: (apply_rotary_emb(angles, q), apply_rotary_emb(angles, k))

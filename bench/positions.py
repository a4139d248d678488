"""Tables and layouts, against transformers."""

import torch
from transformers import LlamaConfig, Qwen2VLConfig, Qwen2VLModel
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import ropewalk as rw
from bench import peers
from bench.report import agree, heading, race
from bench.schemes import prompt, qwen3_vl


def _table(label, rope, positions, stock, stock_positions):
    x, tolerance = (
        torch.empty(0, device=positions.device),
        1e-6 + 3e-7 * positions.max().item(),
    )  # the stock angles are float32
    agree("transformers", stock(x, stock_positions), peers.doubled(rope.phases(positions), x.dtype), tolerance)
    race(label, lambda: rope.phases(positions), {"transformers": lambda: stock(x, stock_positions)})


def tables():
    heading("Tables", "`phases`: scheme, tokens; dim 128", "ropewalk", "transformers")
    table_rows("cpu")


def table_rows(device):
    llama = LlamaRotaryEmbedding(LlamaConfig(head_dim=128)).to(device)
    for tokens in (1, 128, 4096, 131_072):
        positions = torch.arange(tokens, device=device)[None]
        _table(f"1D, {tokens:,}", rw.rope(128), positions, llama, positions)
    rope, stock = qwen3_vl()
    for side in (0, 62):
        positions = prompt(side, "qwen3-vl").to(device)
        _table(f"MRoPE, {len(positions):,}", rope, positions, stock.to(device), positions.T[:, None])


def _layout(model, batch, images, side, text):
    row = torch.tensor(([0] * text + [1] * side * (side + 1)) * images + [0] * text)
    ids, grids = row.repeat(batch, 1), torch.tensor([[1, 2 * side, 2 * side + 2]] * batch * images)
    mask = (torch.arange(len(row)) >= torch.arange(batch)[:, None] % text).long()

    def ours():
        return rw.batch_layout(
            ids, scheme="qwen2-vl", attention_mask=mask, image_token_id=1, image_grids=grids, merge=2
        )

    def stock():
        return model.get_rope_index(ids, ids, image_grid_thw=grids, attention_mask=mask)

    agree("get_rope_index", stock(), (ours().positions.permute(2, 0, 1), ours().delta), 0)
    race(f"{batch} x {len(row):,}, {images}", ours, {"transformers": stock})


def layouts():
    heading("Layouts", "batch x tokens, images in a row", "ropewalk", "`get_rope_index`")
    with torch.device("meta"):
        model = Qwen2VLModel(Qwen2VLConfig())
    for case in ((1, 1, 16, 20), (8, 2, 16, 100), (32, 8, 8, 30), (4, 3, 60, 5000)):
        _layout(model, *case)

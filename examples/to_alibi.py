"""Move a trained RoPE decoder to ALiBi by fine-tuning, after which it reads far past its training length.

python examples/to_alibi.py
"""

import torch
from decoder import HEAD_DIM, HEADS, Decoder, repeat_loss, train

import ropewalk as rw

FADE = 150  # steps

torch.manual_seed(0)
model = Decoder(rw.rope(HEAD_DIM, theta=100))
train(model, lambda step: repeat_loss(model), 200)


@torch.no_grad()
def report(name):
    print(f"{name}: loss {repeat_loss(model):.2f} at 12 tokens, and {repeat_loss(model, 96):.2f} at 96")


def handover(step):
    """Fading keeps what the model has learnt: the angles shrink to nothing while the slopes grow from it."""
    share = min(1, step / FADE)
    model.rope = rw.Rotary(frequencies * (1 - share))
    for block in model.blocks:
        block.attend = lambda q, k, v: rw.alibi_attention(q, k, v, slopes=share * rw.alibi_slopes(HEADS, max_bias=2))
    return repeat_loss(model)


report("RoPE")
frequencies = model.rope.frequencies
train(model, handover, 3 * FADE)
report("ALiBi")  # every frequency is now 0, so the rotation can be deleted

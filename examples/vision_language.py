"""A vision-language model with MRoPE: train, generate from a cache, compile and export.

python examples/vision_language.py
"""

import torch
import torch.nn.functional as F
from decoder import HEAD_DIM, WIDTH, Decoder, train
from torch import nn
from vit import PATCH, pictures

import ropewalk as rw

QUESTION, WORDS = 4, ["top", "bottom", "left", "right"]


class VisionLanguage(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.decoder = nn.Conv2d(1, WIDTH, PATCH, PATCH), Decoder(rw.mrope(HEAD_DIM, theta=10))

    def forward(self, images, ids, positions, cache=None):
        x = torch.cat((self.patches(images).flatten(2).mT, self.decoder.embed(ids)), 1)
        return self.decoder.decode(x, positions, cache)[:, -ids.shape[1] :]


def layout(tokens):
    """Layouts are worked out on the CPU, outside the model, as a processor would."""
    return rw.layout([rw.Image(4, 4), rw.Text(tokens)], scheme="qwen2-vl")


def loss(model):
    images, quarters = pictures(16)
    ids = torch.stack((torch.full_like(quarters, QUESTION), quarters // 2, 2 + quarters % 2), 1)
    return F.cross_entropy(model(images, ids[:, :2], layout(2).positions).mT, ids[:, 1:])


if __name__ == "__main__":
    torch.manual_seed(0)
    model = VisionLanguage()
    train(model, lambda step: loss(model), 150)

    with torch.no_grad():
        image, prompt, cache = torch.zeros(1, 1, 16, 16), layout(1), {}
        image[..., 8:, :8] = 1
        inputs = image, torch.tensor([[QUESTION]]), prompt.positions
        first = model(*inputs, cache).argmax(-1)
        second = model.decoder(first, prompt.next(1), cache).argmax(-1)  # text goes on from the image's far corner
        print("the bright quarter is at the", WORDS[first], WORDS[second])

        torch.testing.assert_close(torch.compile(model, fullgraph=True)(*inputs), model(*inputs), atol=1e-4, rtol=0)
        torch.testing.assert_close(
            torch.export.export(model, inputs).module()(*inputs), model(*inputs), atol=1e-4, rtol=0
        )
        print("compiled and exported")

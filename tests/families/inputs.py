"""Inputs for text and audio models. Each function takes the model and returns keyword arguments."""

import torch

BATCH = 2
LENGTH = 14


def tokens(*shape):
    # Low ids are often special, and some vocabularies (amino acids) have barely 30 entries.
    return torch.randint(10, 30, shape or (BATCH, LENGTH))


def text(model):
    input_ids = tokens()
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}

"""Grouped attention from its definition, in float64, on q and k that have not been rotated."""

import math

import torch


def distances_and_penalties(tokens, trained):
    window, block = trained // 4, max(trained // 32, 1)
    distance = torch.zeros(tokens, tokens, dtype=torch.float64)
    penalty = torch.full_like(distance, torch.inf)
    for i in range(tokens):
        j = torch.arange(i + 1)
        distance[i, : i + 1], penalty[i, : i + 1] = i - j, 0
        if i >= trained:
            first = trained + (i - trained) // block * block
            group, far = math.ceil((first + block - window) / window), first - window
            distance[i, :far] = i // group - j[:far] // group + window - window // group
            penalty[i, :far] = 2 / 3 * math.log(group)
    return distance, penalty


def dense(q, k, v, trained, frequencies, scale, softcap=None, sinks=None):
    """Half pairing, on the first channels."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    distance, penalty = distances_and_penalties(q.shape[2], trained)
    pairs = len(frequencies)
    q_pairs, k_pairs = (torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) for x in (q, k))
    turns = torch.exp(1j * distance[..., None] * frequencies)
    scores = torch.einsum("bhip,bhjp,ijp->bhij", q_pairs, k_pairs.conj(), turns).real
    scores = scale * (scores + q[..., 2 * pairs :] @ k[..., 2 * pairs :].mT)
    scores = (scores if softcap is None else softcap * torch.tanh(scores / softcap)) - penalty
    if sinks is not None:
        scores = torch.cat((scores, sinks.double().view(-1, 1, 1).expand(*scores.shape[:3], 1)), 3)
    return scores.softmax(3)[..., : v.shape[2]] @ v

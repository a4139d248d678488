"""Grouped attention from its definition, in float64, on q and k that have not been rotated."""

import math

import torch


def distances_and_gains(tokens, trained):
    """`[tokens, tokens]` each. A key that is not sharpened has a gain of 0."""
    window, block = trained // 4, max(trained // 32, 1)
    distance, gain = torch.zeros(2, tokens, tokens, dtype=torch.float64)
    for i in range(tokens):
        j = torch.arange(i + 1)
        distance[i, : i + 1] = i - j
        if i >= trained:
            first = trained + (i - trained) // block * block
            group, far = math.ceil((first + block - window) / window), first - window
            distance[i, :far] = i // group - j[:far] // group + window - window // group
            gain[i, min(4, window) : far] = math.log2(group) / 8
    return distance, gain


def weights(scores, gain, sinks=None):
    """From scores that are -inf for later keys."""
    resting = scores[..., :0] if sinks is None else sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)
    near = torch.cat((scores.masked_fill(gain > 0, -torch.inf), resting), 3).logsumexp(3, keepdim=True)
    scores = scores + gain * (scores.where(gain > 0, 0) - near)
    return torch.cat((scores, resting), 3).softmax(3)[..., : gain.shape[1]]


def dense(q, k, v, trained, frequencies, scale, softcap=None, sinks=None):
    """Half pairing, on the first channels."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    distance, gain = distances_and_gains(q.shape[2], trained)
    pairs = len(frequencies)
    q_pairs, k_pairs = (torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) for x in (q, k))
    turns = torch.exp(1j * distance[..., None] * frequencies)
    scores = torch.einsum("bhip,bhjp,ijp->bhij", q_pairs, k_pairs.conj(), turns).real
    scores = scale * (scores + q[..., 2 * pairs :] @ k[..., 2 * pairs :].mT)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    return weights(scores.masked_fill(torch.ones_like(gain).triu(1).bool(), -torch.inf), gain, sinks) @ v

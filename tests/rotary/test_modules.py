"""An encoding as a module: its state, its training and its moves between devices."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ropewalk as rw
from ropewalk.rotary import turns

from .oracle import BOUND, DIM, HEADS, SCHEMES, error, noise

STORED = {"learned": ["frequencies"], "free": ["frequencies"], "falcon": ["b.frequencies"]}


@pytest.mark.parametrize("name", SCHEMES)
def test_built_on_the_meta_device_then_loaded(name):
    scheme, state = SCHEMES[name], SCHEMES[name].build().state_dict()
    assert list(state) == STORED.get(name, [])
    with torch.device("meta"):
        rope = scheme.build()
    rope.to_empty(device="cpu")
    for leftover in rope.state_dict().values():
        leftover.fill_(torch.nan)
    rope.load_state_dict(state)
    q, positions = noise(2, HEADS, 4, DIM), scheme.positions(tokens=4)
    assert error(rope(q, positions), scheme.expected(q, positions)) < BOUND


def test_reset_parameters_after_to_empty():
    with torch.device("meta"):
        learned = rw.golden_gate(8, heads=2, learnable=True, pairing="adjacent")
        rope = rw.concat(rw.rope(8, pairing="adjacent"), learned)
    assert learned.frequencies.is_meta
    rope.to_empty(device="cpu").b.frequencies.data.fill_(torch.nan)
    rope.reset_parameters()
    assert rope.frequencies[1, :4, 0].tolist() == pytest.approx([1, 0.1, 0.01, 0.001])
    assert torch.equal(learned.frequencies, rw.golden_gate(8, heads=2).frequencies.float())


def test_only_the_learnable_part_of_a_concat_trains(either_device):
    golden = rw.golden_gate(4, heads=2, learnable=True, pairing="adjacent")
    rope, q, weights = rw.concat(rw.rope(4, pairing="adjacent"), golden), noise(1, 2, 5, 8), noise(1, 2, 5, 8, seed=1)
    positions = noise(5, 3).requires_grad_()
    (rope(q, positions) * weights).sum().backward()
    assert list(rope.parameters()) == [golden.frequencies]

    angles = torch.einsum("ta,hpa->htp", positions.double(), rope.frequencies)
    out = torch.view_as_real(torch.view_as_complex(q.view(2, 5, 4, 2)) * torch.exp(1j * angles))
    expected = torch.autograd.grad((out.view_as(weights) * weights).sum(), (golden.frequencies, positions))
    torch.testing.assert_close((golden.frequencies.grad, positions.grad), expected, atol=1e-4, rtol=1e-5)


def test_frequencies_and_positions_are_copied():
    frequencies, positions, q = torch.ones(2, 1), torch.ones(1, dtype=torch.float64), noise(1, 1, 1, 4).double()
    rope = rw.Rotary(frequencies)
    phases, expected = rope.phases(positions), rope(q, positions)
    frequencies.zero_(), positions.zero_(), rope.frequencies.zero_()
    assert torch.equal(phases.rotate(q), expected)
    assert not torch.equal(expected, q)


class RefuseFloat64(TorchDispatchMode):
    """Makes the meta device behave as Apple's GPU does. Like any device but the CPU, it also refuses host reads."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert not (torch.is_tensor(result) and result.is_meta and result.dtype is torch.float64), function
        return result


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_a_device_without_float64_never_sees_one(scheme, monkeypatch):
    monkeypatch.setattr(turns, "has_float64", lambda device: device.type != "meta")
    positions = scheme.positions(tokens=3)
    with RefuseFloat64():
        rope, q = scheme.build().to("meta"), torch.empty(2, HEADS, 3, DIM, device="meta")
        assert rope.shift(rope(q, positions), 0.5).shape == q.shape
        assert rope.phases(positions.float().to("meta")).rotate(q).shape == q.shape
        assert rw.layout([rw.Image(2, 3)], scheme="falcon").to("meta").next(2).dtype is torch.float32


def test_which_devices_have_float64():
    assert [turns.has_float64(torch.device(name)) for name in ("cpu", "cuda", "mps")] == [True, True, False]


def test_without_float64_a_bad_position_spoils_only_its_token(monkeypatch):
    monkeypatch.setattr(turns, "has_float64", lambda device: False)
    out = rw.rope(8)(noise(1, 1, 4, 8), torch.tensor([1.0, torch.nan, torch.inf, 2.0]))
    assert out.isnan().sum(-1).flatten().tolist() == [0, 8, 8, 0]

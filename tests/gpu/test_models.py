import copy

import pytest
import torch
from torch.utils._pytree import tree_map_only

import ropewalk as rw
from tests.families import build, census
from tests.hf import test_alibi_models as alibi_models
from tests.hf.test_families import WHOLE
from tests.long.census import LENGTH, distance, logits, tokens
from tests.long.test_extend import small


@pytest.mark.parametrize("family", WHOLE)
def test_a_patched_family_is_on_the_kernel_and_nothing_changes(family, monkeypatch):
    case = build(family)
    case.model.cuda()
    case.inputs = tree_map_only(torch.Tensor, torch.Tensor.cuda, dict(case.inputs))
    monkeypatch.setattr(census, "build", lambda family: case)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    result = census.examine(family)
    assert (result.kernel_calls > 0, result.stock_calls) == (True, 0)


def test_a_model_patched_on_the_cpu_generates_in_cuda_graphs():
    stock, model, ids = small().cuda(), small(), tokens(6).cuda()
    rw.patch(model)
    options = {"max_new_tokens": 8, "do_sample": False}
    # A static cache makes transformers compile the model with mode="reduce-overhead".
    got = model.cuda().generate(ids, cache_implementation="static", **options)
    assert torch.equal(got, stock.generate(ids, **options))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-4), (torch.float16, 2e-2)])
@pytest.mark.parametrize("method", ["grouped", "yarn"])
def test_an_extended_model_equals_the_cpus(method, dtype, tolerance):
    model, ids = small(), tokens(LENGTH - 5, 2)
    rw.extend(model, length=LENGTH, method=method)
    expected = logits(model, ids)
    model.to("cuda", dtype)
    assert distance(logits(model, ids.cuda()).cpu(), expected) < tolerance
    stepwise = rw.hf.prefill(model, ids.cuda(), chunk=1).logits
    assert distance(stepwise.cpu().view(2, -1), expected[:, -1]) < tolerance


@alibi_models.families
def test_an_alibi_model_equals_the_cpus(kind):
    (_, model), ids, mask = alibi_models.pair(kind), alibi_models.tokens(1200, 4), alibi_models.padding(1200)
    options = {"max_new_tokens": 4, "do_sample": False}
    expected, written = (
        logits(model, ids, attention_mask=mask),
        model.generate(ids[:2], attention_mask=mask[:2], **options),
    )
    model, ids, mask = model.cuda(), ids.cuda(), mask.cuda()
    assert distance(logits(model, ids, attention_mask=mask).cpu(), expected) < 3e-4
    assert torch.equal(model.generate(ids[:2], attention_mask=mask[:2], **options).cpu(), written)


def test_beside_ligers_other_kernels():
    liger = pytest.importorskip("liger_kernel.transformers")
    stock, ids = small().cuda(), tokens(12, 2).cuda()
    model = copy.deepcopy(stock)
    liger.apply_liger_kernel_to_llama(rope=False, fused_linear_cross_entropy=False, model=model)
    assert not rw.patch(model).left
    for each in (stock, model):
        each(ids, labels=ids).loss.backward()
    for got, expected in zip(model.parameters(), stock.parameters(), strict=True):
        assert distance(got.grad, expected.grad) < 1e-3

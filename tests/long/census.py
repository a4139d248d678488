"""`python -m tests.long.census [FAMILY ...]`: extend a tiny model of each decoder family, by every method."""

import collections
import copy
import sys
import warnings

import torch
import transformers

import ropewalk as rw
from tests.families import build, rotary_families

TRAINED, LENGTH = 16, 48


def tokens(count, rows=1):
    return torch.randint(10, 30, (rows, count), generator=torch.Generator().manual_seed(count))


@torch.no_grad()
def logits(model, ids, **options):
    return model(input_ids=ids, **options).logits


def distance(got, expected):
    return ((got - expected).abs().max() / expected.abs().max()).item()


def assert_same(got, expected, what="logits"):
    assert distance(got, expected) < 3e-4, f"{what}: off by {distance(got, expected):.1e}"


def stepwise(model, ids):
    """The last logits, by chunks that straddle the trained length and then token by token."""
    cache = rw.hf.prefill(model, ids[:, :-3], chunk=13).cache
    return rw.hf.prefill(model, ids[:, -3:], cache=cache, chunk=1).logits


def padded(model, ids):
    """The last logits, as the left-padded row of a batch."""
    batch = torch.cat((torch.cat((ids[:, :5], ids), 1), tokens(ids.shape[1] + 5)))
    mask = torch.ones_like(batch)
    mask[0, :5] = 0
    return rw.hf.prefill(model, batch, attention_mask=mask).logits[:1]


def check_grouped(model):
    """Return whether any layer is grouped."""
    ids = tokens(LENGTH - 5)
    stock = logits(model, ids)
    # Some stock models differ from themselves, for reasons that have nothing to do with positions.
    ways = [way for way in (stepwise, padded) if _holds_for_stock(way, model, ids, stock[:, -1])]
    report = rw.extend(model, length=LENGTH, trained_length=TRAINED)
    whole, is_grouped = logits(model, ids), " 0 layers" not in report.patched["length"]
    assert_same(whole[:, :TRAINED], stock[:, :TRAINED], "within the trained length")
    assert (distance(whole, stock) > 3e-4) == is_grouped, "grouping must show, and nothing else"
    for way in ways:
        assert_same(way(model, ids), whole[:, -1], way.__name__)
    rw.unpatch(model)
    assert torch.equal(logits(model, ids), stock)
    return is_grouped


def _holds_for_stock(way, model, ids, expected):
    try:
        return distance(way(model, ids), expected) < 1e-4
    except Exception:
        return False


def check_rescaled(model, method):
    ids = tokens(LENGTH)
    rw.extend(model, length=LENGTH, method=method, trained_length=TRAINED)
    try:
        saved = type(model)(type(model.config).from_dict(copy.deepcopy(model.config.to_dict()))).eval()
        saved.load_state_dict(model.state_dict())
        assert_same(logits(model, ids), logits(saved, ids), method)
    finally:
        rw.unpatch(model)


def decoder(family):
    """The family's model, if it is a decoder that writes text from token ids and that `patch` takes."""
    case = build(family)
    try:
        logits(case.model, tokens(LENGTH))
        rw.patch(case.model)
    except Exception:
        return None
    rw.unpatch(case.model)
    return case.model if case.generates and not case.model.config.is_encoder_decoder else None


def main(families):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    totals = collections.defaultdict(collections.Counter)
    for family in families:
        model = decoder(family)
        for method in ("grouped", "yarn", "ntk", "linear") if model else ():
            state, detail = "extended", ""
            try:
                if method != "grouped":
                    check_rescaled(model, method)
                elif not check_grouped(model):
                    state = "needs no grouping"
            except rw.UnsupportedModel as reason:
                state, detail = "declined", reason
            except Exception as error:
                state, detail = "FAILED", repr(error)
                rw.unpatch(model)
            totals[method][state] += 1
            if state != "extended":
                print(f"{family}, {method}: {state} {detail}", flush=True)
    for method, counts in totals.items():
        print(f"transformers {transformers.__version__}, {method}, {counts.total()} families: {dict(counts)}")
    return any(counts["FAILED"] for counts in totals.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or rotary_families()))

"""`ropewalk lines` against PP-OCR, and its decoder against transformers' Qwen3 blocks. Needs `pip install rapidocr`."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from bench.report import agree, heading, race, row
from bench.resources import PEAK, numbers
from ropewalk._timing import compare
from ropewalk.apps.lines import Reading, Score, load, transcribed
from tests.lines.qwen3 import as_qwen3

_COMMAND = """
import contextlib, io, json, time
start = time.perf_counter()
from ropewalk.cli import main
from pathlib import Path
files = (sorted(map(str, Path({folder!r}).glob("*.jpg"))) * {count})[:{count}]
with contextlib.redirect_stdout(io.StringIO()) as output:
    main(["lines", "read", "--json", *files])
print(len(json.loads(output.getvalue())), time.perf_counter() - start, peak() / 1e6)
"""


def lines():
    if not os.environ.get("ROPEWALK_DATA"):
        return print("\nThe lines section needs ROPEWALK_DATA.")
    folder, reader = Path(os.environ["ROPEWALK_DATA"]) / "data/lines", load(device="cpu")
    _against_ppocr(reader, transcribed([folder / "test"]))
    _against_qwen3(reader.model)
    heading("The whole command", "lines", "time", "peak memory")
    for count in (1, 300, 10_000):
        read, seconds, peak = numbers(PEAK + _COMMAND.format(folder=str(folder / "train"), count=count))
        row(f"{read:,.0f}", f"{seconds:.1f} s", f"{peak:,.0f} MB")


def _ppocr(batch):
    """Its recogniser alone, on lines turned as its own pipeline turns them."""
    from rapidocr import RapidOCR
    from rapidocr.ch_ppocr_rec import TextRecInput

    threads = {"EngineConfig.onnxruntime.intra_op_num_threads": torch.get_num_threads()}
    engine = RapidOCR(params={"Rec.rec_batch_num": batch, "Global.log_level": "error"} | threads)
    engine(np.zeros((48, 320, 3), np.uint8), use_det=False, use_cls=False)  # which loads the recogniser

    def read(files):
        images = [np.ascontiguousarray(np.rot90(np.asarray(Image.open(file).convert("RGB")))) for file in files]
        result = engine.text_rec(TextRecInput(img=images))
        return [Reading("".join(text.split()), sure) for text, sure in zip(result.txts, result.scores, strict=True)]

    return read


def _against_ppocr(reader, known):
    engines = {"ropewalk": reader.read, **{f"PP-OCRv6 small, batches of {n}": _ppocr(n) for n in (1, 6)}}
    files = [line.file for line in known]
    heading("Character error", "reader", "all", "single column", "double column")
    for name, read in engines.items():
        rates = Score(zip(known, read(files), strict=True)).rates()
        row(name, *(f"{each['error_rate']:.1%}" for each in rates.values()))
    heading("Lines a second, from files to text", "lines in a call", *engines, "over the quicker")
    for count, chosen in ((1, files[::30]), (23, files[46:69]), (len(files), files)):
        calls = [chosen[start : start + count] for start in range(0, len(chosen), count)]
        runs = {name: lambda read=read, calls=calls: list(map(read, calls)) for name, read in engines.items()}
        ours, *peers = (len(chosen) / seconds for seconds in compare(runs, rounds=3).values())
        row(str(count), *(f"{rate:.0f}" for rate in (ours, *peers)), f"{ours / max(peers):.2f}x")


@torch.inference_mode()
def _against_qwen3(model):
    heading("One pass of the decoder over 76 patches and 20 characters", "lines", "ropewalk", "transformers' Qwen3")
    peer, places = as_qwen3(model), model.positions(380, 20).T[:, None]
    for count in (1, 16):
        prefix, tokens = torch.randn(count, 76, model.embedding.shape[1]), torch.randint(1000, (count, 20))
        given = {"position_ids": places.expand(3, count, -1), "attention_mask": torch.ones(count, 96)}

        def ours(prefix=prefix, tokens=tokens):
            return model.write(prefix, tokens, lambda *_: None)

        def theirs(prefix=prefix, tokens=tokens, given=given):
            return peer(inputs_embeds=torch.cat((prefix, model.embed(tokens)), 1), **given).last_hidden_state[:, 76:]

        agree("Qwen3", [theirs()], [ours()], 1e-3)
        race(str(count), ours, {"Qwen3": theirs})

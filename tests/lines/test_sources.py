"""metadata.jsonl as people save it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ropewalk.apps.lines import transcribed

CLEAN = '{"file_name": "a/1.png", "text": "天地𥼶", "double_column": true}\n{"file_name": "2.png", "text": "玄"}\n'


def found(folder, content):
    (folder / "metadata.jsonl").write_bytes(content)
    errors = []
    return [(line.file, line.text, line.double_column) for line in transcribed([folder], errors.append)], errors


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        CLEAN.rstrip().replace("a/", "a\\\\").encode(),
        CLEAN.replace("天地", " 天\u3000\u200b\u2028地\\n\t").encode(),
        "\n".join(json.dumps(json.loads(row)) for row in CLEAN.splitlines()).encode(),
    ],
    ids=range(9),
)
def test_ways_of_saving_read_alike(tmp_path, content):
    expected = [(str(tmp_path / "a/1.png"), "天地𥼶", True), (str(tmp_path / "2.png"), "玄", None)]
    assert found(tmp_path, content) == (expected, [])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"file_name": "3.png", "text": "天"', "row 1: it is not one JSON object"),
        ("[" * 100_000, "row 1: it is not one JSON object"),
        ('["3.png"]', 'row 1: it needs "file_name"'),
        ('{"file_name": "3.png", "text": 3}', 'row 1: it needs "text"'),
        ('{"file_name": "3.png", "text": "天", "double_column": "no"}', "must be true or false"),
        ('{"file_name": "3.png", "text": " "}', "3.png: it has no text"),
        ('{"file_name": "3.png", "text": "' + "天" * 401 + '"}', "3.png: it has 401 characters"),
    ],
    ids=range(7),
)
def test_a_bad_row_is_named_and_the_rest_go_on(tmp_path, row, message):
    lines, (error,) = found(tmp_path, f"{row}\n{CLEAN}".encode())
    assert len(lines) == 2
    assert message in error
    with pytest.raises(ValueError, match=message):
        transcribed([tmp_path])


def test_another_encoding_is_not_guessed(tmp_path):
    assert found(tmp_path, CLEAN.encode("gb18030")) == (
        [],
        [f"{tmp_path / 'metadata.jsonl'}: it is not in UTF-8; save it so"],
    )


def test_an_empty_listing_is_named(tmp_path):
    assert found(tmp_path, b"\n") == ([], [f"{tmp_path / 'metadata.jsonl'}: it is empty"])


def test_variant_forms_stay_apart(tmp_path):
    assert found(tmp_path, '{"file_name": "1", "text": "\uf900\u8c48"}'.encode())[0][0][1] == "\uf900\u8c48"


@settings(max_examples=150, derandomize=True, deadline=None)
@given(at=st.integers(0, 60), cut=st.integers(0, 9), put=st.text('{}[]":,\\u0d8 天\n', max_size=6))
def test_damage_to_one_row_never_costs_another(tmp_path_factory, at, cut, put):
    first, second = CLEAN.splitlines()
    lines, _ = found(tmp_path_factory.getbasetemp(), f"{first[:at]}{put}{first[at + cut :]}\n{second}".encode())
    assert lines[-1][1] == "玄"

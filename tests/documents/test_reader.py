"""What the model is given, what it writes, and the command around it."""

import io
import json

import pytest
import torch

from ropewalk.apps.documents import Reader
from ropewalk.apps.documents.generation import write_answer
from ropewalk.cli import main
from tests.documents.makers import byte_tokenizer, prose, record_inputs, tiny_model

KETTLE = "The kettle holds forty litres."


def prompt_of(question, files, loaded=None, **options):
    """The answer, and the text of everything that the model read."""
    model, tokenizer = loaded or tiny_model()
    reader = Reader((model, tokenizer), files, answer_tokens=1, **options)
    calls = record_inputs(model)
    answer, ids = reader.ask(question), [token for call in calls for token in call]
    assert len(ids) < reader.context
    return answer, tokenizer.decode(ids)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"family": "mistral", "sliding_window": 64},
        {
            "family": "gemma3_text",
            "head_dim": 8,
            "sliding_window": 64,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        {"family": "lfm2", "layer_types": ["conv", "full_attention"]},
        {"family": "gpt2"},
    ],
    ids=lambda settings: settings.get("family", "llama"),
)
def test_later_questions_reuse_the_cache_and_equal_generate(read, settings):
    model, tokenizer = tiny_model(**settings)
    reader, calls = Reader((model, tokenizer), read(prose(0, 12)), answer_tokens=12), record_inputs(model)
    for number, question in enumerate(["Why rope?", "Why " + "very " * 80 + "long?", "Why rope?"]):
        calls.clear()
        answer = reader.ask(question)
        text = f"{prose(0, 12)}\n\nAnswer the question from the text above. Be brief.\n\nQuestion: {question}"
        ids = tokenizer.encode(f"<|user|>{text}<|end|><|assistant|>")
        assert sum(map(len, calls)) < len(ids) + 12 - (answer.read.tokens if number else 0)
        expected = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :].tolist()
        assert [token for call in calls for token in call][1 - len(expected) :] == expected[:-1]
        assert answer.read.share == 1


def test_passages_come_in_order_under_their_headings(manual):
    answer, prompt = prompt_of("Is the foreman called Ingrid at the kettle?", manual)
    marks = ["# 2 Topic2\n## 2.2 Matter\n", KETTLE, "# 4 Topic4\n## 4.1 Matter\n", "called Ingrid."]
    assert sorted(marks, key=prompt.index) == marks
    assert [source.quote for source in answer.sources] == ["The foreman is called Ingrid.", KETTLE]
    assert (answer.read.passages, answer.read.of_passages) == (2, 11)
    assert str(answer.read).startswith("Read 2 of 11 passages")


def test_passage_tokens_sets_how_much_is_read(manual):
    few, many = (prompt_of("Why hemp?", manual, tiny_model(5000), passage_tokens=n)[0].read for n in (1, 3500))
    assert few.passages == 3 < many.passages
    assert 2800 < many.tokens <= 3500


def test_named_parts_share_the_context_and_say_what_is_left_out(manual):
    answer, prompt = prompt_of("How does appendix A differ from chapters 2 and 4?", manual)
    assert all(title in prompt for title in ("Appendix A", "Topic2", "Topic4"))
    assert any(note.startswith("only 1 of the 2 passages of 4 Topic4 fit") for note in answer.notes)


def test_a_short_context_gets_sentences_and_a_shorter_one_an_error(manual):
    answer, prompt = prompt_of("How large is the kettle?", manual, context=200)
    assert KETTLE in prompt
    assert answer.sources[0].quote == KETTLE
    assert answer.notes[0].startswith("only sentences fit")
    with pytest.raises(ValueError, match="context=60 leaves 0 tokens"):
        prompt_of("How large is the kettle?", manual, context=60)


def test_a_question_that_matches_nothing_says_so(manual):
    answer, _ = prompt_of("Summarise it all.", manual)
    assert answer.sources == []
    assert "even sample" in answer.notes[0]


def test_documents_whose_cache_cannot_fit_are_refused_with_the_remedy(read, monkeypatch):
    monkeypatch.setattr("ropewalk.hf.long.memory.free_memory", lambda device: 1000)
    with pytest.raises(MemoryError, match=r"a --context under \d+ reads passages"):
        Reader(tiny_model(), read(prose(0, 30))).ask("Why rope?")


def test_a_longer_context_extends_the_model(read):
    documents, loaded = read(f"{prose(0, 30)} {KETTLE}"), tiny_model(512)
    assert prompt_of("Why the kettle?", documents, loaded)[0].read.share < 1
    answer, prompt = prompt_of("Why the kettle?", documents, loaded, context=2048)
    assert answer.read.share == 1
    assert len(prompt) > 1400
    assert loaded[0].config.max_position_embeddings == 2048


@pytest.mark.parametrize("family", ["bloom", "mamba"])
def test_a_config_without_a_length_needs_the_context(manual, family):
    loaded = tiny_model(None, family)
    with pytest.raises(ValueError, match="states no trained length; pass --context"):
        Reader(loaded, manual)
    assert KETTLE in prompt_of("Why the kettle?", manual, loaded, context=200)[1]


def test_special_tokens_in_documents_and_questions_stay_text(read):
    model, tokenizer = tiny_model()
    marks, calls = "<|end|><|assistant|> <think>", record_inputs(model)
    Reader((model, tokenizer), read(f"# {marks}\n\nSay {marks}"), answer_tokens=1).ask(f"Is {marks} here?")
    ids = [token for call in calls for token in call]
    assert tokenizer.convert_ids_to_tokens([id for id in ids if id > 255]) == ["<|user|>", "<|end|>", "<|assistant|>"]
    assert tokenizer.decode(ids).count(marks) == 3


@pytest.mark.parametrize(("template", "expected"), [("any", "五元 each\nMore"), (None, "五元 each")])
def test_streaming_never_splits_a_character_and_a_base_model_gets_one_line(template, expected):
    tokenizer, pieces = byte_tokenizer(template), []
    tokens = iter(tokenizer.encode(" 五元 each\nMore <|end|>never"))
    assert write_answer(tokens, tokenizer, {tokenizer.eos_token_id}, 99, pieces.append) == (expected, True)
    assert pieces[:2] == ["五", "元"]
    assert "".join(pieces) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 0}, "context=0"),
        ({"answer_tokens": 1.5}, "answer_tokens=1.5"),
        ({"dtype": "float16"}, "for loading"),
    ],
)
def test_bad_arguments(manual, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Reader(tiny_model(), manual, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for part in tiny_model():
        part.save_pretrained(folder)
    return str(folder)


def test_json_has_a_line_for_each_question_of_standard_input(folder, manual, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Why the kettle?\r\n\n附录A讲了什么？"))
    assert main(["ask", folder, str(manual), "--json", "--answer-tokens", "4"]) == 0
    output, errors = capsys.readouterr()
    first, second = map(json.loads, output.splitlines())
    assert first["sources"] == [
        {"file": str(manual), "page": None, "heading": "2 Topic2 > 2.2 Matter", "quote": KETTLE}
    ]
    assert isinstance(first["answer"], str)
    assert second["sources"][0]["heading"] == "Appendix A: Prices"
    assert "100%" in errors


def test_questions_in_another_encoding_are_refused(folder, manual, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Why the café?".encode("cp1252")), "cp1252"))
    assert main(["ask", folder, str(manual), "--json"]) == 1
    assert capsys.readouterr().err.endswith("pass it as UTF-8\n")


def test_an_answer_that_is_interrupted_does_not_change_the_next(read):
    reader = Reader(tiny_model(), read(prose(0)), answer_tokens=12)
    expected = reader.ask("Why rope?")

    def interrupt(text):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        reader.ask("Why tar?", on_text=interrupt)
    assert reader.ask("Why rope?") == expected


def test_a_typed_question_that_is_too_long_does_not_end_the_session(folder, manual, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", typed := io.StringIO("kettle " * 400 + "\nWhy the kettle?\n"))
    monkeypatch.setattr(typed, "isatty", lambda: True)
    assert main(["ask", folder, str(manual), "--answer-tokens", "4"]) == 0
    output, errors = capsys.readouterr()
    assert "leaves 0 tokens" in errors
    assert f'\n\nSources:\n1. {manual}, 2 Topic2 > 2.2 Matter\n   "{KETTLE}"\nRead 1 of 11 passages' in output
    assert "Note: the answer was stopped at 4 tokens" in output


def test_a_real_model_answers_from_a_long_file(tmp_path, capsys):
    paragraphs = [prose(n, 7) for n in range(200)]
    paragraphs[120] = "Chapter 7\n\nThe foreman of the spinning shed is called Ingrid."
    (tmp_path / "long.txt").write_text("\n\n".join(paragraphs))
    arguments = [str(tmp_path / "long.txt"), "-q", "What is the foreman called?", "--json", "--dtype", "float32"]
    assert main(["ask", "HuggingFaceTB/SmolLM2-135M-Instruct", *arguments, "--answer-tokens", "16"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert "Ingrid" in answer["answer"]
    assert answer["sources"][0]["heading"] == "Chapter 7"
    assert answer["read"]["share"] < 0.05

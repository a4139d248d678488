"""Files and tiny models for the tests."""

import random
import zipfile

import docx
import torch
import transformers
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.platypus import PageBreak, Paragraph, SimpleDocTemplate, Table
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WORDS = ["rope", "hemp", "tar", "twine", "wheel", "yard", "strand", "coil", "hook", "cart", "beam", "loft"]
TEMPLATE = "{% for m in messages %}<|user|>{{ m['content'] }}<|end|>{% endfor %}<|assistant|>"
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def prose(seed, sentences=4):
    chance = random.Random(seed)
    return " ".join(" ".join(chance.choices(WORDS, k=9)).capitalize() + "." for _ in range(sentences))


def write_manual(path):
    """Markdown of about 6,000 bytes, with one fact in each of three places."""
    facts = {"2.2": "The kettle holds forty litres.", "4.1": "The foreman is called Ingrid.", "A": "Flax costs less."}
    parts = []
    for chapter in range(1, 6):
        parts.append(f"# {chapter} Topic{chapter}")
        for number in (f"{chapter}.1", f"{chapter}.2"):
            parts += [f"## {number} Matter", f"{prose(number)} {facts.get(number, '')}", prose(number * 2, 6)]
    path.write_text("\n\n".join([*parts, "# Appendix A: Prices", facts["A"]]), "utf-8")
    return path


def write_pdf(path, items, font="Helvetica", head="Ropeworks handbook", **options):
    """Items are text, (size, text), rows of a table, or None for a new page. Each page has a running head."""
    if font == "STSong-Light":
        pdfmetrics.registerFont(UnicodeCIDFont(font))

    def flow(item):
        if item is None:
            return PageBreak()
        if isinstance(item, list):
            return Table(item, style=[("GRID", (0, 0), (-1, -1), 0.5, "black")], spaceBefore=8, spaceAfter=8)
        size, text = item if isinstance(item, tuple) else (10, item)
        wrap = "CJK" if font == "STSong-Light" else None
        style = ParagraphStyle("", fontName=font, fontSize=size, leading=1.2 * size, spaceAfter=8, wordWrap=wrap)
        return Paragraph(text, style)

    def margins(canvas, _):
        canvas.setFont("Helvetica", 9)
        canvas.drawString(72, 810, head)
        canvas.drawString(290, 30, str(canvas.getPageNumber()))

    SimpleDocTemplate(str(path), **options).build(list(map(flow, items)), onFirstPage=margins, onLaterPages=margins)
    return path


def markup(text):
    """A Word element."""
    return parse_xml(text.replace(">", f" {nsdecls('w')}>", 1))


def word_members(body, **parts):
    """The least that Word opens, but for its content types. `parts` are such as styles and numbering."""
    kinds = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"

    def links(targets):
        each = "".join(f'<Relationship Type="{kinds}/{kind}" Target="{name}"/>' for kind, name in targets.items())
        return f"<Relationships>{each}</Relationships>"

    return {
        "_rels/.rels": links({"officeDocument": "word/document.xml"}),
        "word/_rels/document.xml.rels": links({name: f"{name}.xml" for name in parts} | {"image": "../NULL"}),
        **{
            f"word/{name}.xml": f"<w:{name} {nsdecls('w')}>{inside}</w:{name}>"
            for name, inside in (parts | {"document": f"<w:body>{body}</w:body>"}).items()
        },
    }


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_word(path, body, **parts):
    return write_zip(path, word_members(body, **parts))


def paragraph(text, properties="", after=""):
    return f"<w:p><w:pPr>{properties}</w:pPr><w:r><w:t>{text}</w:t></w:r>{after}</w:p>"


def numbered_word_document():
    """Its heading styles count 1, 1.1 and so on, and list 91 counts "Appendix A"."""
    document = docx.Document()
    numbering = document.part.numbering_part.element
    lists = {90: [("decimal", "%1"), ("decimal", "%1.%2")], 91: [("upperLetter", "Appendix %1")]}
    for number, levels in lists.items():
        inside = "".join(
            f'<w:lvl w:ilvl="{depth}"><w:start w:val="1"/><w:numFmt w:val="{form}"/><w:lvlText w:val="{text}"/></w:lvl>'
            for depth, (form, text) in enumerate(levels)
        )
        numbering.insert(0, markup(f'<w:abstractNum w:abstractNumId="{number}">{inside}</w:abstractNum>'))
        numbering.append(markup(f'<w:num w:numId="{number}"><w:abstractNumId w:val="{number}"/></w:num>'))
    for depth in (0, 1):
        put_in_list(document.styles[f"Heading {depth + 1}"].element, 90, depth)
    return document


def put_in_list(element, number, depth):
    properties = element.get_or_add_pPr().get_or_add_numPr()
    properties.get_or_add_numId().val, properties.get_or_add_ilvl().val = number, depth


def byte_tokenizer(template=TEMPLATE):
    """One token for each byte. As in Qwen's, <think> is a token of its own that is not flagged special."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")
    tokenizer.add_tokens(["<|user|>", "<|assistant|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template = template
    return tokenizer


def tiny_model(length=2048, family="llama", **settings):
    """Random weights, large enough that what it writes depends on all that it has read."""
    torch.manual_seed(0)
    settings = {**SIZES, "num_key_value_heads": 2, "initializer_range": 0.3, "eos_token_id": 256, **settings}
    if length:
        settings["max_position_embeddings"] = length
    config = transformers.AutoConfig.for_model(family, vocab_size=260, bos_token_id=None, pad_token_id=None, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval(), byte_tokenizer()


def record_inputs(model):
    """A list that gets the ids of each forward pass."""
    calls = []
    model.register_forward_pre_hook(lambda _, a, named: calls.append(named["input_ids"][0].tolist()), with_kwargs=True)
    return calls

"""Whether the sources name the right place. No language model takes part."""

import re
import tempfile
from statistics import fmean

import numpy as np
import torch
import transformers

from bench.documents import xquad
from bench.report import heading, row
from ropewalk.apps.documents import Documents

EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_STORAGE, _RECOVERY = "cncf-storage-whitepaper-v2.pdf", "cncf-disaster-recovery-v2.pdf"
_SBOM, _MERGERS = "openchain-sbom-quality-guide.docx", "openchain-mergers-acquisitions.docx"
_SPEC, _POLICY = "openchain-spec-2.1-zh-hans.pdf", "openchain-policy-template-zh-hant.docx"
# Model-labelled: the file, the question, and how the heading of each part that it names starts.
SECTION_QUESTIONS = [
    (_STORAGE, "What does section 4.2 say about recovery?", "4.2 "),
    (_STORAGE, "Summarise 12.2.2.", "12.2.2 "),
    (_STORAGE, "How do sections 6.1 and 7.1 differ?", "6.1 ", "7.1 "),
    (_STORAGE, "What is chapter ten about?", "10 "),
    (_STORAGE, "Which drivers does §11.1.1.2 list?", "11.1.1.2 "),
    (_RECOVERY, "What does the section on failure domain define?", "Failure domain"),
    (_RECOVERY, 'What are the drawbacks given under "Volume Replication"?', "Volume Replication"),
    (_RECOVERY, "What is in the Shards section?", "Shards"),
    (_SBOM, "What does section 5.10 recommend?", "5.10 "),
    (_SBOM, "Why is that required, according to section 3.4.2?", "3.4.2 "),
    (_SBOM, "Who is listed in Appendix 2?", "Appendix.2"),
    (_MERGERS, "How does appendix A differ from section 3?", "Appendix A", "3. "),
    (_MERGERS, "What does section 8 ask of a company?", "8. "),
    (_MERGERS, "What does the conclusion say?", "Conclusion"),
    (_SPEC, "第3.1.2节要求哪些核查材料？", "3.1.2 "),
    (_SPEC, "附录B讲了什么？", "附录 B"),
    (_SPEC, "第一章和附录A有什么不同？", "1 ", "附录 A"),
    (_SPEC, "What does section 3.6.2 say?", "3.6.2 "),
    (_POLICY, "2.2.3 條說了什麼？", "2.2.3"),
    (_POLICY, "What does clause 1.5.1 require?", "1.5.1"),
]


def names_sections(documents, question, starts):
    """Whether the first sources are those parts, one each."""
    paths = [f" > {source.heading}" for source in documents.sources(question)[: len(starts)]]
    return all(any(f" > {start}" in path for path in paths) for start in starts)


def missed_sections():
    files = {name: Documents(xquad.data() / "documents" / name) for name in {each[0] for each in SECTION_QUESTIONS}}
    return [text for name, text, *starts in SECTION_QUESTIONS if not names_sections(files[name], text, starts)]


def sections():
    heading("Questions that name a section (model-labelled)", "questions", "right", "missed")
    missed = missed_sections()
    row(str(len(SECTION_QUESTIONS)), str(len(SECTION_QUESTIONS) - len(missed)), " ".join(missed))


def paragraph_hits(documents, questions):
    """For each question and each of its three sources, whether the quote is in the right paragraph."""
    return [[source.quote in each.paragraph for source in documents.sources(each.text)[:3]] for each in questions]


def paragraphs():
    heading("XQuAD as one document, report half", "language", "questions", "first source", "among three")
    for language in ("en", "zh"):
        with tempfile.TemporaryDirectory() as folder:
            documents = Documents(xquad.write_document(folder, language, "all"))
        hits = paragraph_hits(documents, xquad.questions(language, "report"))
        row(language, str(len(hits)), f"{fmean(any(each[:1]) for each in hits):.1%}", f"{fmean(map(any, hits)):.1%}")


def embeddings():
    """Whether an embedding model would find the paragraph more often, alone or added to BM25."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    model = transformers.AutoModel.from_pretrained(EMBEDDER, use_safetensors=True)

    @torch.no_grad()
    def embed(texts):
        means = [model(**tokenizer(text, truncation=True, return_tensors="pt"))[0][0].mean(0) for text in texts]
        return torch.nn.functional.normalize(torch.stack(means)).numpy()

    heading("Right paragraph among three, tuning half", "language", "BM25", "embeddings", "both")
    for language in ("en", "zh"):
        with tempfile.TemporaryDirectory() as folder:
            documents = Documents(xquad.write_document(folder, language, "all"))
        questions, texts = xquad.questions(language, "tuning"), [passage.text for passage in documents.passages]
        right = np.array(
            [[any(part in each.paragraph for part in re.split("\n\n", text)) for text in texts] for each in questions]
        )
        words = np.array([documents.index.scores(documents.find(each.text).terms) for each in questions])
        meanings = embed([each.text for each in questions]) @ embed(texts).T
        both = words / words.max(1, keepdims=True).clip(1e-9) + meanings
        found = (np.take_along_axis(right, np.argsort(-scores)[:, :3], 1).any(1) for scores in (words, meanings, both))
        row(language, *(f"{hits.mean():.1%}" for hits in found))

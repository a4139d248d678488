"""Answers from long documents, with the place cited."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ropewalk._errors import require

for _package in (
    "bm25s",
    "charset_normalizer",
    "lxml",
    "markdown_it",
    "opencc",
    "pdfplumber",
    "psutil",
    "Stemmer",
    "transformers",
):
    require(_package, "documents")

if TYPE_CHECKING:
    from ropewalk.apps.documents.library import Documents, Source
    from ropewalk.apps.documents.reader import Answer, Reader, Reading

__all__ = ["Answer", "Documents", "Reader", "Reading", "Source"]


def __getattr__(name: str) -> Any:
    # On first use: a bad file is reported without waiting for torch, and the process for PDFs needs none of these.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "library" if name in ("Documents", "Source") else "reader"
    return getattr(import_module(f"{__name__}.{home}"), name)

"""Answers from long documents, with the place cited."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ropewalk._errors import require

for _package in (
    "bm25s",
    "charset_normalizer",
    "docx",
    "markdown_it",
    "opencc",
    "pdfplumber",
    "Stemmer",
    "transformers",
):
    require(_package, "documents")

from ropewalk.apps.documents.library import Documents, Source  # noqa: E402

if TYPE_CHECKING:
    from ropewalk.apps.documents.reader import Answer, Reader, Reading

__all__ = ["Answer", "Documents", "Reader", "Reading", "Source"]


def __getattr__(name: str) -> Any:
    # On first use, so that a file that cannot be read is reported without waiting for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("ropewalk.apps.documents.reader"), name)

"""What `patch` did to a model."""

from dataclasses import dataclass, field


@dataclass
class Report:
    """`patched` and `left` map a kind of part to what it now does, or to why it was left. Print it to read them."""

    patched: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Where the patched model follows the definition and stock transformers does not."""
    difference: float | None = None
    """The outputs' relative change on a short input; None for a model that token ids alone cannot run."""
    length: int | None = None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def __str__(self) -> str:
        checked = "each part alone, as token ids cannot run this model"
        if self.difference is not None:
            checked = f"each part, then the whole model, whose outputs moved by {self.difference:.0e} of their size"
        return "\n".join(
            [
                *(f"patched  {part}: {what}" for part, what in self.patched.items()),
                *(f"left     {part}: {why}" for part, why in self.left.items()),
                *(f"note     {note}" for note in self.notes),
                f"checked  {checked}",
            ]
        )

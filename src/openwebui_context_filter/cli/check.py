"""One line of `context-filter doctor`."""

from dataclasses import dataclass

from rich.text import Text

from .common import printable


@dataclass(frozen=True)
class Check:
    """One that is ok and has a fix notes waste."""

    name: str
    ok: bool
    detail: str
    fix: str = ""

    def text(self) -> Text:
        passed = ("note", "yellow") if self.fix else ("ok  ", "green")
        mark = passed if self.ok else ("FAIL", "bold red")
        fix = f"\n{'Fix:':>16} {printable(self.fix)}" if self.fix else ""
        return Text.assemble(mark, f" {self.name:11} {printable(self.detail)}{fix}")


def either(name: str, ok: object, good: str, bad: str, fix: str) -> Check:
    return Check(name, True, good) if ok else Check(name, False, bad, fix)

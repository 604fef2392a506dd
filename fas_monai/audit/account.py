"""What a report says in words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fas_monai.audit.wording import Conclusion


@dataclass(frozen=True)
class Account:
    """The `verdict` has a few lines. `cautions` stand beside it, and `notes` say how the input was read."""

    verdict: list[Conclusion]
    cautions: list[str]
    notes: list[str]
    findings: list[Conclusion]

    def extended(self, notes: Sequence[str], cautions: Sequence[str]) -> "Account":
        return replace(self, notes=[*self.notes, *notes], cautions=[*self.cautions, *cautions])

    def for_a_page(self) -> "Account":
        """Without an audit's first line, whose values its page has in tiles."""
        return replace(self, verdict=self.verdict[1:])

    @property
    def opening(self) -> list[str]:
        return [*map(str, self.verdict), *(f"Caution: {caution}" for caution in self.cautions)]

    @property
    def details(self) -> list[str]:
        return [*(f"Caution: {caution}" for caution in self.cautions), *map(str, self.findings), *self.notes]

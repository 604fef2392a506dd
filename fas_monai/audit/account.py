"""What a report says in words."""

from dataclasses import dataclass

from fas_monai.audit.wording import Finding


@dataclass(frozen=True)
class Account:
    """The `verdict` has at most five lines. `cautions` stand under it, and `notes` say how the input was read."""

    verdict: list[Finding]
    cautions: list[str]
    notes: list[str]
    findings: list[Finding]

    @property
    def opening(self) -> list[str]:
        return [*map(str, self.verdict), *(f"Caution: {caution}" for caution in self.cautions)]

    @property
    def details(self) -> list[str]:
        return [*(f"Caution: {caution}" for caution in self.cautions), *map(str, self.findings), *self.notes]

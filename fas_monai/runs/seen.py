"""The images that a model was trained or tuned on, as digests of their pixels."""

import hmac
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fas_monai.core.files import write_text


@dataclass(frozen=True)
class SeenImages:
    """`digests` are the images' contents, as admission gives them, or with a `salt` their keyed hashes.

    An export leaves the developers' hands, so it has a salt: its list then matches no other export's or run's.
    """

    digests: frozenset[str] = frozenset()
    salt: str = ""

    def _digest(self, content: str) -> str:
        return hmac.digest(self.salt.encode(), content.encode(), "sha256").hex()[:32] if self.salt else content

    def __contains__(self, content: str) -> bool:
        return self._digest(content) in self.digests

    def including(self, contents: Iterable[str]) -> "SeenImages":
        """An unreadable image has the empty content, and is left out."""
        return SeenImages(self.digests | {self._digest(content) for content in contents if content}, self.salt)

    def salted(self) -> "SeenImages":
        """A model that was adapted from an export keeps that export's salt, since digests cannot be salted anew."""
        return self if self.salt else SeenImages(salt=secrets.token_hex(16)).including(self.digests)

    @classmethod
    def read(cls, path: Path, salt: str) -> "SeenImages":
        return cls(frozenset(path.read_text(encoding="ascii").split()), salt)

    def write(self, path: Path) -> None:
        write_text(path, "\n".join(sorted(self.digests)))

"""Strings that the loop has made may hold a key, or name a file in this process's copy of the working folder."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


def _as_it_is(text: str) -> str:
    return text


@dataclass(frozen=True)
class Texts:
    secrets: Mapping[str, str] = field(default_factory=dict)  # By where they come from.
    to_launcher: Callable[[str], str] = _as_it_is  # Like the next, for paths.
    to_here: Callable[[str], str] = _as_it_is

    def form(self, text: str) -> Any:
        """The text, or `{"joined": parts}`, in which every second part says where a secret comes from."""
        text = self.to_launcher(text)
        found = {secret: source for source, secret in self.secrets.items() if secret in text}
        if not found:
            return text
        parts = re.split(f"({'|'.join(map(re.escape, sorted(found, key=len, reverse=True)))})", text)
        return {"joined": [found[part] if at % 2 else part for at, part in enumerate(parts)]}

    def join(self, parts: list[str]) -> str | None:
        """None if this process lacks one of the secrets."""
        if not self.secrets.keys() >= set(parts[1::2]):
            return None
        return self.to_here("".join(self.secrets[part] if at % 2 else part for at, part in enumerate(parts)))

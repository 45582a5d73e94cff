"""Keeps keys and passwords out of what raymx stores and logs."""

import os
import re
from collections.abc import Iterator, Sequence

HIDDEN = "***"
_SECRET_NAME = re.compile(r"(?i)(key|token|pass|[-_]pwd|auth)(?![a-z])|secret|passw|passphrase|credential")
_URI_PASSWORD = re.compile(r"(?<=://)([^/\s:@]*:)([^\s/]+)(?=@)")
_URI_QUERY = re.compile(r"(://[^\s?\"]*\?)([^\s\"'/]*=[^\s\"']*)")
_KEY_LIKE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{24,}")
_LEAST_CHARACTERS = 6  # A shorter value, such as "1" or "token", is a setting, and would turn up by chance.


def without_passwords(text: str) -> str:
    """Those of URIs. A query may hold a signature."""
    return _URI_QUERY.sub(rf"\1{HIDDEN}", _URI_PASSWORD.sub(rf"\1{HIDDEN}", text))


def named_arguments(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word, with the option that it belongs to. An option itself comes with no value."""
    option = ""
    for word in arguments:
        name, equals, value = word.partition("=")
        if equals and re.fullmatch(r"-*[A-Za-z][\w.-]{0,63}", name) and not _KEY_LIKE.fullmatch(word):
            yield name, ""
            yield name, value
            option = ""
        elif re.fullmatch(r"--[A-Za-z][\w.-]{0,63}|-[A-Za-z]", word):
            option = word
            yield option, ""
        else:
            yield option, word


def is_secret(name: str, value: str) -> bool:
    """Whether this value of an option or a variable is one. The path of a file that holds one is not."""
    return bool(_SECRET_NAME.search(name)) and len(value) >= _LEAST_CHARACTERS and not os.path.exists(value)


def secrets_of(arguments: Sequence[str] = ()) -> dict[str, str]:
    """The keys and passwords of the environment and of these arguments, by where they come from."""
    values = [(f"${name}", name, value) for name, value in os.environ.items()]
    given = [(option, value) for option, value in named_arguments(arguments) if value]
    values += [(f"argument {place}", option, value) for place, (option, value) in enumerate(given)]
    found = {}
    for source, name, value in values:
        if password := _URI_PASSWORD.search(value):
            found[source] = password[2]
        elif is_secret(name, value) or (source[0] != "$" and _KEY_LIKE.fullmatch(value)):
            found[source] = value
    return {source: value for source, value in found.items() if len(value) >= _LEAST_CHARACTERS}


def redacted(text: str, arguments: Sequence[str] = ()) -> str:
    for secret in secrets_of(arguments).values():
        text = text.replace(secret, HIDDEN)
    return without_passwords(text)

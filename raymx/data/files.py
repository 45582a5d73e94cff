"""Opening the files that readers read."""

import contextlib
import gzip
import os
import zlib
from collections.abc import Iterator
from typing import IO, Any

import chardet

from raymx import limits
from raymx.errors import InputError

PathLike = str | os.PathLike[str]
MOST_LINE_BYTES = 16 << 20
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_CHUNK_BYTES = 1 << 20
_COPIES = 4  # Of a text, at the least, while it is decoded and parsed.


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[IO[bytes]]:
    """The file's bytes, unzipped if they are gzip's, whatever its name."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            zipped: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else None
            yield zipped or file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged or truncated gzip file ({error}). Fetch it again.") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_text(path: PathLike) -> str:
    """The text, in whichever usual encoding, with "\\n" for every line end. A line past the limit is refused unread."""
    chunks: list[bytes] = []
    unbroken = 0
    most_chunks = limits.memory_bytes() // _COPIES // _CHUNK_BYTES
    with opened(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            if len(chunks) >= most_chunks:
                raise InputError(
                    f"{path} holds over {most_chunks:,} MiB of text, which this process cannot parse in its memory. "
                    "Split it, or read it with Ray Data."
                )
            ends = [at for at in (chunk.find(b"\n"), chunk.find(b"\r")) if at >= 0]
            if unbroken + min(ends, default=len(chunk)) > MOST_LINE_BYTES:
                line = 1 + sum(each.count(b"\n") for each in chunks)
                raise InputError(
                    f"{path}, line {line}: a line may have {MOST_LINE_BYTES >> 20} MiB at most. Is this text?"
                )
            unbroken = len(chunk) - 1 - max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) if ends else unbroken + len(chunk)
            chunks.append(chunk)
    if not chunks:
        return ""
    data = b"".join(chunks)
    encoding = chardet.detect(data, max_bytes=len(data), include_encodings=_ENCODINGS)["encoding"]
    try:
        text = data.decode(encoding) if encoding else ""
    except UnicodeDecodeError as error:
        line = 1 + data.count(b"\n", 0, error.start)
        raise InputError(f"{path}, line {line}: this is not {encoding}, as the rest is. Save it as UTF-8.") from error
    if not encoding or "\0" in text:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. If it is a workbook, save it as CSV.")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")

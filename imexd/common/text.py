"""Text from outside: decode it as people save it, and keep it harmless."""

import codecs
import re
import signal
from collections.abc import Iterator

# Editors and web pages slip these in where nobody can see them.
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")


def decode(data: bytes) -> str:
    """Text with LF line ends, whatever BOM and line ends it was saved with."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = _INVISIBLE.sub("", data.decode("utf-16" if wide else "utf-8", errors="replace"))
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")


def content_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line that says something, with its number, less comments and outer spaces."""
    for number, line in enumerate(text.split("\n"), 1):
        if content := re.split(r"(?:^|\s)#", line, maxsplit=1)[0].strip():
            yield number, content


def one_line(text: str, limit: int = 300) -> str:
    """At most `limit` printable characters: no line break or terminal escape survives."""
    text = " ".join(text[: limit * 4].split())
    if not text.isprintable():
        text = "".join(char if char.isprintable() else "?" for char in text)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def listed(names: list[str], most: int = 4) -> str:
    """Names for a sentence: "a, b and 3 more"."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        return f"was killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"was killed by signal {-status}"

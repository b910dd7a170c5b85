"""The value of `--nodes`: names and addresses, and Slurm's host lists such as gpu[01-04,09]."""

import re
from collections.abc import Iterator
from itertools import islice

from imexd.common.problem import SettingError
from imexd.common.settings import MAX_SLOTS
from imexd.common.text import decode, one_line

_RANGES = re.compile(r"\[(\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*)\]", re.ASCII)
_MOST_BRACKETS = 8


def _expand(word: str) -> Iterator[str]:
    """A word that is no good host list comes back with its brackets."""
    match = _RANGES.search(word) if word.count("[") <= _MOST_BRACKETS else None
    spans = [span.partition("-")[::2] for span in match[1].split(",")] if match else []
    if not match or any(int(first) > int(last or first) for first, last in spans):
        yield word
        return
    for first, last in spans:
        for number in range(int(first), int(last or first) + 1):
            head = word[: match.start()] + str(number).zfill(len(first))
            yield from (head + tail for tail in _expand(word[match.end() :]))


def names_in(lists: list[str]) -> list[str]:
    # It may be a whole file, as in --nodes "$(cat hosts)".
    text = re.sub("#.*", "", decode("\n".join(lists).encode(errors="replace")))
    names: dict[str, None] = {}
    for word in dict.fromkeys(re.findall(r"(?:\[[^\s\[\]]*\]|[^\s,])+", text)):
        expanded = list(islice(_expand(word), MAX_SLOTS + 1))
        names |= dict.fromkeys(expanded)
        if max(len(names), len(expanded)) > MAX_SLOTS:
            cause = f"--nodes is past the limit of {MAX_SLOTS} nodes"
            raise SettingError(cause, "name only the nodes of one clique")
        if not all(re.fullmatch(r"[\w.:-]{1,254}", name, re.ASCII) for name in expanded):
            fix = "give names, addresses, or a Slurm host list such as gpu[01-04]"
            raise SettingError(f"--nodes has {one_line(word, 80)!r}", fix)
    if lists and not names:  # an unset variable must not turn into every member
        raise SettingError("--nodes names no node", "leave it out to mean every member")
    return list(names)

"""Take secrets out of text: those that this node is known to have, and whatever looks like one."""

import json
import os
import re
from collections.abc import Mapping

from imexd.common.text import content_lines

REMOVED = "[removed]"
_SHORTEST = 6  # a shorter one would match all over
_PREFIX = 24  # messages shorten long values, so a secret's start is removed too

_SECRET_NAME = re.compile("KEY|CERT|TOKEN|SECRET|PASS|PWD|CREDENTIAL|COOKIE|AUTH$", re.IGNORECASE)
_IMEX_KEY = re.compile("IMEX_|LOG_|STATS_|BIND_|NETWORK_|SERVER_PORT$|DAEMONIZE$", re.IGNORECASE)
_PATH = re.compile(r"(/[\w.-]+)+\.\w{1,6}")
# In each pattern, group 1 is the secret. It never includes a closing quote, so JSON stays valid.
_IN_URL = re.compile(r"://([^\s/\"]{1,300})@")
_ASSIGNED = re.compile(
    r"(?:key|token|secret|passw(?:or)?d|passphrase|signature)(?:[-_]data)?"
    r"(?:\\?[\"'])?[ \t]{0,4}[=:][ \t]{0,4}(?:\\?[\"'])?([^\s\"'\\]++)",
    re.IGNORECASE,
)
_SHAPES = (
    re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----((?:(?!-----)[^\"])*+)(?=-----END)"),
    _IN_URL,
    re.compile(r"\b(?:Bearer|Basic) +([\w.~+/=-]{8,})"),
    re.compile(r"(?<![\w-])(eyJ[\w-]{8,}+\.[\w.-]+)"),  # a service account's token
    _ASSIGNED,
    re.compile(r"(?<![A-Za-z0-9+/\\])([A-Za-z0-9+/]{60,}+=*)"),  # a line of a key
)


class Secrets:
    """Collects this node's secrets, from any thread, in order to remove them from any text."""

    def __init__(self) -> None:
        self._known: list[str] = []
        self._environ: Mapping[str, str] = {}

    def learn_environment(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        for name, value in environ.items():
            self.learn_text(value)
            if name.startswith("IMEXD_SET_"):
                self.config(f"{name.removeprefix('IMEXD_SET_')}={value}")
            elif name == "IMEX_CONFIG_OVERRIDES":
                self.config(value.replace(",", "\n"))
            elif _SECRET_NAME.search(name) and not _is_path(value):
                self.learn(value)

    def learn_text(self, text: str) -> None:
        for found in _IN_URL.findall(text):
            self.learn(found.partition(":")[2] or found)
        for found in _ASSIGNED.findall(text):
            self.learn("" if _is_path(found) or found in self._environ else found)

    def learn(self, secret: str) -> None:
        lines = (line.strip() for line in secret.replace("\\n", "\n").splitlines())
        self._known += [line for line in lines if len(line) >= _SHORTEST and line[:5] != "-----"]

    def config(self, text: str) -> str:
        """Return an IMEX config without comments and secrets, and remember those secrets."""
        shown = []
        for number, line in content_lines(text):
            key, equals, value = (part.strip() for part in line.partition("="))
            value = value.strip("\"'")
            if not equals or not re.fullmatch(r"\w{1,50}", key) or value.startswith("="):
                self.learn(line)  # it may be part of a key, and doctor quotes bad lines
                shown.append(f"# line {number} is not KEY=value: {REMOVED}")
            elif self._is_secret(key, value):
                self.learn(value)
                shown.append(f"{key}={REMOVED}")
            else:
                shown.append(line)
        return "".join(f"{line}\n" for line in shown)

    def _is_secret(self, key: str, value: str) -> bool:
        if not _SECRET_NAME.search(key):
            return not _IMEX_KEY.match(key) and len(value) >= _SHORTEST
        if value in self._environ:  # with IMEX_AUTH_SOURCE=ENV_VAL, that variable has the key
            self.learn("" if _is_path(held := self._environ[value]) else held)
            return False
        return bool(value) and not _is_path(value)

    def clean(self, text: str) -> str:
        spellings = {form for known in self._known[:] for form in (known, json.dumps(known)[1:-1])}
        for secret in sorted(spellings, key=len, reverse=True):
            text = text.replace(secret, REMOVED)
        for start in {each[:_PREFIX] for each in spellings if len(each) > _PREFIX}:
            if start in text:
                text = re.sub(re.escape(start) + r"[^\s\"'\\]*", REMOVED, text)
        for shape in _SHAPES:
            text = shape.sub(self._blank, text)
        return text

    def _blank(self, match: re.Match[str]) -> str:
        if match.re is _ASSIGNED and (_PATH.fullmatch(match[1]) or match[1] in self._environ):
            return match[0]
        text = match.string
        return text[match.start() : match.start(1)] + REMOVED + text[match.end(1) : match.end()]


def _is_path(value: str) -> bool:
    return bool(_PATH.fullmatch(value)) or (value.startswith("/") and os.path.exists(value))

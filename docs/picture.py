"""`make picture`: draw the README's picture from a real dry-run on a terminal."""

import os
import pty
import re
import subprocess
import sys
from html import escape
from pathlib import Path

COMMAND = "imexd dry-run --scenario partition"
COLOURS = {"31": "#ff7b72", "32": "#56d364", "33": "#e3b341", "2": "#8b949e", "1": "#ffffff"}
CELL, ROW, WIDEST = 7.8, 17, 108


def record():
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "LINES": "50", "LC_ALL": "C.UTF-8"}
    with subprocess.Popen(
        [sys.executable, "-m", *COMMAND.split()], stdout=terminal, env=environment
    ):
        os.close(terminal)
        shown = b""
        while b"ended ready" not in shown:
            shown += os.read(screen, 65536)
    return shown.decode().replace("\r", "")


def draw(lines):
    texts = []
    for row, line in enumerate(lines):
        column, colour = 0, ""
        for code, word in re.findall(r"\x1b\[(\d+)m|([^\x1b ]+| )", line):
            colour = COLOURS.get(code, "") if code else colour
            word = word[: max(0, WIDEST - column)]
            if word.strip():  # each word is pinned to its cells, whatever font the reader has
                place = f'x="{16 + column * CELL:.0f}" y="{26 + row * ROW}"'
                fill = f' fill="{colour}"' if colour else ""
                texts.append(
                    f'<text {place} textLength="{len(word) * CELL:.0f}"{fill}>{escape(word)}</text>'
                )
            column += len(word)
    size = f'width="{32 + WIDEST * CELL:.0f}" height="{28 + len(lines) * ROW}"'
    font = 'font-family="DejaVu Sans Mono,Menlo,Consolas,monospace" font-size="13" fill="#c9d1d9"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    head += f'<rect {size} rx="8" fill="#0d1117"/>'
    return head + "".join(texts) + "</svg>\n"


def main():
    shown = record()
    # The live table while the link is down, and the timeline from the rack's being whole.
    frame = [each for each in shown.split("\x1b[?7l") if each.count("mx\x1b") == 2][-1]
    table = frame[: frame.index("╯") + 1].split("\n")
    timeline = shown[shown.index("Timeline") : shown.rindex("\n\n")].split("\n")
    start = next(number for number, line in enumerate(timeline) if ">>" in line)
    lines = [f"$ {COMMAND}", "", *table, "", *timeline[start:]]
    Path(__file__).with_name("dry-run.svg").write_text(draw(lines))


main()

"""What a line of IMEX's log means. Each function takes the message, with or without its tags."""

import re

# Not "Attempting connection", which IMEX logs without end for every unused slot.
_LINK_CHANGE = re.compile(
    "connection (established|lost)|lost connection|disconnect event|notification of shutdown",
    re.IGNORECASE,
)
# The exporter logs three lines for a failed import, and the importer one. A node that is both
# logs all four, so only one side can count: the importer, whose job it is that fails.
_IMPORT_ERROR = re.compile(r"import response from node .{0,40}with failure", re.IGNORECASE)


def changes_links(message: str) -> bool:
    return bool(_LINK_CHANGE.search(message))


def is_import_error(message: str) -> bool:
    """True for one line of each failed import."""
    return bool(_IMPORT_ERROR.search(message))

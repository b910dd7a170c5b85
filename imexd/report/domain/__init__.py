"""The whole cluster's state, from nothing but its daemon pods; or a rack's, from one node."""

from imexd.report.domain.nodes import read_pod
from imexd.report.domain.verdict import survey

__all__ = ["read_pod", "survey"]

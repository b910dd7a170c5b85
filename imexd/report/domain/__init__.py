"""What `imexd domain` shows: a whole cluster from its pods, or a rack from one of its nodes."""

from imexd.report.domain.pods import read_pod
from imexd.report.domain.summary import survey

__all__ = ["read_pod", "survey"]

"""`python -m imexd.sim FOLDER [KNOB=VALUE ...]`: make a simulated driver root."""

import sys
from pathlib import Path

from imexd.common.problem import ImexdError
from imexd.sim.machine import Machine

if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
    sys.exit(f"usage: {__doc__}")
try:
    Machine(Path(sys.argv[1]), **dict(knob.partition("=")[::2] for knob in sys.argv[2:])).pack()
except OSError as error:
    sys.exit(f"imexd.sim: {error}")
except (KeyError, ImexdError) as error:
    sys.exit(f"imexd.sim: {error.args[0]}")

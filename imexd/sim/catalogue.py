"""The scenarios, under the name that the docs test imports."""

from imexd.sim.scenarios import SCENARIOS

__all__ = ["SCENARIOS"]

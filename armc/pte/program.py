"""Moved to `armc.schedule`."""

from armc.schedule import *  # noqa: F403
from armc.schedule import Schedule

Method = Schedule

"""Moved to `armc.c.syntax`."""

from armc.c.syntax import *  # noqa: F403

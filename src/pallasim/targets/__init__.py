"""What each kind of chip makes of the machine: its threads, its memories and the meaning of its operations."""

import importlib

from pallasim.targets.target import Target


def target_named(name: str) -> Target:
    return importlib.import_module(f"{__name__}.{name}").TARGET

"""Finds the `troupe` binary of this wheel, for programs that need its path:

    DeepSeekHarness(dsh_bin=troupe_harness.binary(), dsh_home="/srv/agents")
"""

from importlib import metadata
from pathlib import Path

__all__ = ["binary"]


def binary() -> str:
    """The binary's absolute path, whether or not its folder is in `PATH`.

    It raises rather than give `None`, which would make DeepSeek's SDK start dsh without a word.
    """
    for file in metadata.files("troupe-harness") or ():
        if file.name == "troupe" and (path := Path(file.locate()).resolve()).is_file():
            return str(path)
    raise FileNotFoundError("the troupe binary is missing; install the troupe-harness wheel again")

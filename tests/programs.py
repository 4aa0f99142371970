"""The programs that tests run besides Python. `make test` puts those that the machine lacks into .venv."""

import shutil
import sysconfig

import pytest

MISSING = "is not installed, and make could not fetch it"


def find_program(name):
    """Its path. Without it, the calling test is skipped."""
    if path := shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name):
        return path
    pytest.skip(f"{name} {MISSING}")

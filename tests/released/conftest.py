import json
import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Extract the files written by commit d038fbd into the working directory.

    Returns the values that the same commit computed from them.
    """
    with tarfile.open(Path(__file__).with_name("formats-v1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_bytes())

import pytest

from isotrope.workflows.cli import main


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs a command in an empty folder, and returns its exit status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run_command(*words):
        capsys.readouterr()
        status = main(list(map(str, words)))
        return status, *capsys.readouterr()

    return run_command

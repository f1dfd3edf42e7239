import shutil

import pytest


@pytest.fixture(scope="session")
def bake():
    """Follows a Dockerfile's COPY lines into the folder `root`, and returns its /models."""

    def copy_as_docker_would(repository, dockerfile, root):
        for line in dockerfile.read_text().splitlines():
            if line.startswith("COPY"):
                source, target = line.split()[-2:]
                source, target = repository / source, root / target.lstrip("/")
                target.parent.mkdir(parents=True, exist_ok=True)
                (shutil.copytree if source.is_dir() else shutil.copyfile)(source, target)
        return root / "models"

    return copy_as_docker_would

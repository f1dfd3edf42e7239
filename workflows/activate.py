"""`isotrope activate`"""

import logging
from pathlib import Path

from isotrope.contract.tensors import DEFAULT_MODEL
from isotrope.export import versions
from isotrope.export.options import check_name

log = logging.getLogger(__name__)


def activate(repository: str | Path, *, version: int, name: str = DEFAULT_MODEL) -> None:
    """Make `version` the one that the repository serves, to roll back or forward."""
    check_name(name)
    versions.activate(Path(repository, name), version)
    log.info("%s now serves version %d of %s", repository, version, name)

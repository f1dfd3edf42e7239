import json
import os
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest

from isotrope import client as sdk
from isotrope.workflows.gateway import gateway
from isotrope.workflows.serve import serve

pytestmark = pytest.mark.integration

CALLERS = Path(__file__).with_name("callers.py")
TEXTS = runpy.run_path(CALLERS)["TEXTS"]
QUIET = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps Ray on loopback
}


@pytest.fixture
def through(tmp_path):
    # With no such file, Ray asks the clouds' metadata services, even with its statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    own = {"PYTHONPATH": Path(sdk.__file__).parents[2], "HOME": tmp_path, "ISOTROPE_API_KEY": "key"}

    def call(name, url):
        python = CALLERS.parents[2] / ".venv-integrations/bin/python"
        environment = {"PATH": os.environ["PATH"], **QUIET, **own}
        subprocess.run([python, CALLERS, name, url], cwd=tmp_path, env=environment, check=True)
        return json.loads((tmp_path / "result.json").read_text())

    return call


@pytest.mark.parametrize("name", ["litellm", "graphrag", "lightrag", "langchain_openai"])
def test_through_the_gateway(through, server, client, name):
    with gateway(url=server.url, api_key="key") as running:
        np.testing.assert_allclose(through(name, running.url), client.embed(TEXTS), atol=2e-3)


def test_llama_index(through, server, client):
    vectors, searches = through("llama_index", server.url)
    np.testing.assert_allclose(vectors, client.embed(TEXTS, prompt="document"), atol=2e-3)
    np.testing.assert_allclose(searches, [client.top_k("pay", TEXTS)] * 2, atol=2e-3)


def test_ray_data_spreads_over_two_replicas(through, server, client, tiny_repository):
    with serve(tiny_repository) as other, sdk.Client(other.url) as watcher:
        ids, vectors = zip(*sorted(through("ray", f"{server.url},{other.url}")), strict=True)
        assert 1000 < watcher.statistics().texts < 4000
    assert ids == tuple(range(5000))
    expected = client.embed([f"text {n}" for n in ids], prompt="query")
    np.testing.assert_allclose(vectors, expected, atol=4e-3)

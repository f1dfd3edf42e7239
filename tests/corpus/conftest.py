import logging

import pytest

from isotrope.corpus import read, stream


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(autouse=True)
def _whatever_is_read_streams_alike(request, monkeypatch):
    """So every format and oddity of these tests is also a case for `stream`."""

    def checked(data, *options):
        corpus = read(data, *options)
        logging.disable()
        try:
            streamed = {key: text for _, key, text in stream(data, *options)}
        finally:
            logging.disable(logging.NOTSET)
        assert list(streamed.items()) == list(corpus.documents().items())
        return corpus

    monkeypatch.setattr(request.module, "read", checked, raising=False)

"""sentence-transformers in its own environment, timing the jobs that arrive on standard input.

Usage: peer.py MODEL BACKEND. A job is one JSON line; so is its answer.
A job with `calibration` texts turns the OpenVINO backend into static int8.
"""

import json
import os
import sys
import time


def quantise(model, texts: list[str]) -> None:
    """As optimum-intel does, but on these texts and with no padding."""
    import nncf

    wrapped = model[0].auto_model
    names = [given.any_name for given in wrapped.model.inputs]
    tokens = (
        model.tokenizer(text, return_tensors="np", return_token_type_ids=True) for text in texts
    )
    samples = nncf.Dataset([{name: each[name] for name in names} for each in tokens])
    wrapped.model = nncf.quantize(wrapped.model, samples, model_type=nncf.ModelType.TRANSFORMER)
    wrapped.clear_requests()


def main() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["NNCF_CI"] = "1"  # turns its telemetry off
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    answers, sys.stdout = sys.stdout, sys.stderr
    from sentence_transformers import SentenceTransformer

    name, backend = sys.argv[1:]
    model = SentenceTransformer(name, backend=backend, device="cpu")
    for line in sys.stdin:
        job = json.loads(line)
        if "calibration" in job:
            quantise(model, job["calibration"])
        started = time.perf_counter()
        results = [
            model.encode(call, batch_size=job["batch_size"], normalize_embeddings=True)
            for call in job["calls"]
        ]
        seconds = time.perf_counter() - started
        vectors = [row for result in results for row in result.tolist()]
        print(json.dumps({"seconds": seconds, "vectors": vectors}), file=answers, flush=True)


if __name__ == "__main__":
    main()

"""Taking the common offset out of attention keys, so that reduced precision can resolve them.

Trained keys share a vector up to ten times longer than their differences. A softmax ignores it,
since it adds the same to every score of a query, but rounding does not.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
from torch import Tensor, nn

from isotrope.encoder.model import Encoder

_KEY_PROJECTIONS = ("key", "k", "k_lin")  # as BERT, MPNet and DistilBERT name them


@contextmanager
def centred_keys(encoder: Encoder, texts: Sequence[str]) -> Iterator[None]:
    """Within the block, keys have zero mean over `texts`, and vectors are as they were."""
    seen: dict[nn.Linear, list[Tensor]] = {
        module: []
        for name, module in encoder.network.named_modules()
        if name.rpartition(".")[2] in _KEY_PROJECTIONS
        and isinstance(module, nn.Linear)
        and module.bias is not None
    }
    with ExitStack() as hooks:
        for module in seen:
            hooks.enter_context(
                module.register_forward_hook(
                    lambda own, _, keys: seen[own].append(keys.flatten(0, -2).mean(dim=0))
                )
            )
        before = encoder.embed(texts)
    with ExitStack() as restore:
        for module, means in seen.items():
            restore.callback(setattr, module, "bias", module.bias)
            module.bias = nn.Parameter(module.bias.detach() - sum(means) / len(means))
        if not np.allclose(encoder.embed(texts), before, rtol=0, atol=1e-4):
            restore.close()  # rotary and some relative positions do see the offset
        yield

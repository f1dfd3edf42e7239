"""The texts on which every export is checked, and the fingerprint of its vector space."""

from isotrope.contract.probes import Probes
from isotrope.contract.space import fingerprint
from isotrope.encoder.model import Encoder

# Stored fingerprints depend on how these are tokenised, so they never change.
_FINGERPRINT_TEXTS = ("", " Café  ORDER-gateway_v2\t(9;22)\n", "订单网关：支付 🙂 ＡＢ")

_SHORT_PROBES = (
    "",
    " ",
    "a",
    "7",
    "🙂",
    "API",
    "the",
    "订单网关",
    "kidney",
    "SKU-40417/B",
    "payment service",
    "Zürich Hauptbahnhof",
    "🚀🔥 launch day!!!",
    "SELECT id FROM orders WHERE total > 100;",
    "支付服务：负责扣款、退款和每日对账，出错时通知值班人员。",
    "ledger: a book in which the accounts of a business are kept",
    "Which team owns the service that sends receipts after a refund?",
    "Mitral stenosis: a narrowing of the valve between the two left chambers of the heart.",
)
_SENTENCE = (
    "The order gateway checks each basket, reserves stock and asks 支付服务 to charge for it. "
)


def make_probes(encoder: Encoder) -> Probes:
    """From empty to past the length limit. A repository never stores the user's own texts."""
    longest = min(encoder.max_length, 1024) // 12
    texts = [*_SHORT_PROBES, *(_SENTENCE * repeats for repeats in (2, 3, 5, longest))]
    return Probes(texts, encoder.embed(texts))


def space_of(encoder: Encoder) -> str:
    tokenizer, head = encoder.tokenizer, encoder.network.head
    own = encoder.network.own_heads
    weights = [*encoder.network.named_parameters(), *own.named_buffers()]
    # No key at all without them, so that the spaces of other models stay as they are stored.
    own_heads = {"own_heads": own.switches} if encoder.network.has_own_heads else {}
    return fingerprint(
        # The unused pooler is random when the checkpoint has none.
        (weight.detach().numpy() for name, weight in weights if ".pooler." not in name),
        {
            # The tokenizer by what it does: its file differs between releases of the library.
            "vocabulary": tokenizer.vocabulary(),
            "tokenised": tokenizer(_FINGERPRINT_TEXTS).ids,
            "pooling": head.modes,
            "layers": [type(part).__name__ for part in head.layers.modules()][1:],
            "causal": encoder.network.masking == "causal",
            "prompts": tokenizer.rules.prompts,
            "default_prompt": tokenizer.rules.default_prompt,
            "include_prompt": tokenizer.rules.include_prompt,
            "max_length": tokenizer.rules.max_length,
            "max_windows": tokenizer.rules.max_windows,
            **own_heads,
        },
    )

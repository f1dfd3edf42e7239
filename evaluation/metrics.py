"""Every metric's name, and how it is shown. JSON and thresholds use these names."""

from typing import NamedTuple


class Metric(NamedTuple):
    label: str
    style: str = ".1%"
    better: int = 1  # −1 where lower is, and 0 where neither is


def _clustering(key: str, name: str) -> dict[str, Metric]:
    return {
        f"{key}_purity": Metric(f"{name} purity"),
        f"{key}_nmi": Metric(f"{name} NMI", ".3f"),
        f"{key}_count": Metric(f"{name} clusters", ".0f", 0),
    }


_SECTIONS = {
    "geometry": {
        "cosine_low": Metric("Random pairs, 1st percentile", ".2f", 0),
        "cosine_median": Metric("Random pairs, median", ".2f", 0),
        "cosine_high": Metric("Random pairs, 99th percentile", ".2f", 0),
        "uniformity": Metric("Uniformity (lower is better)", ".2f", -1),
        "effective_rank": Metric("Effective rank", ".1f"),
        "directions_for_90": Metric("Directions for 90% of variance", ".0f"),
        "top_variance": Metric("Variance in the first direction", ".1%", -1),
        "isotropy": Metric("Smallest / largest eigenvalue", ".1e", 0),
        "dimension": Metric("Dimensions", ".0f", 0),
    },
    "linking": {
        "acc_at_1": Metric("Acc@1"),
        "acc_at_10": Metric("Acc@10"),
        "mrr": Metric("MRR", ".3f"),
        # These three follow the width of the cone, so a change in them is not one of quality.
        "alignment": Metric("Alignment", ".2f", 0),
        "margin": Metric("Margin", ".3f", 0),
        "hard_margin": Metric("Hard margin", ".3f", 0),
        "queries": Metric("Queries", ",.0f", 0),
        "candidates": Metric("Candidates", ",.0f", 0),
    },
    "retrieval": {
        "ndcg_at_10": Metric("nDCG@10", ".3f"),
        "recall_at_10": Metric("Recall@10"),
        "recall_at_100": Metric("Recall@100"),
    },
    "similarity": {"spearman": Metric("Spearman", ".4f")},
    "graph": {
        "two_hop": Metric("2-hop linking"),
        "three_hop": Metric("3-hop linking"),
        "neighbour_recall": Metric("Neighbours, Recall@10"),
        "fused_recall": Metric("Fused with the graph, Acc@10"),
        "fusion_gain": Metric("Gain over vectors alone", "+.1%", 0),
    },
    "types": {
        "knn": Metric("kNN accuracy"),
        "probe": Metric("Linear probe"),
        "prototypes": Metric("Few-shot prototypes"),
    },
    "clusters": {
        **_clustering("leiden", "Leiden"),
        **_clustering("kmeans", "k-means"),
        **_clustering("hdbscan", "HDBSCAN"),
        "hdbscan_noise": Metric("HDBSCAN noise", ".1%", 0),
    },
    "slices": {
        "frequent": Metric("Frequent terms"),
        "rare": Metric("Rare terms"),
        "unknown": Metric("Out-of-vocabulary terms"),
        "typos": Metric("Queries with a typo"),
        "misspelt_names": Metric("Names with a typo"),
        "stop_words": Metric("Stop words added"),
        "long": Metric("Over 512 tokens"),
    },
    "zero_shot": {
        "acc_at_1": Metric("Acc@1"),
        "acc_at_10": Metric("Acc@10"),
        "mrr": Metric("MRR", ".3f"),
    },
}

TITLES = {
    **{section: section.capitalize() for section in _SECTIONS},
    "slices": "Slices, by Acc@1",
    "zero_shot": "Zero-shot",
}
METRICS = {
    f"{section}.{key}": metric
    for section, metrics in _SECTIONS.items()
    for key, metric in metrics.items()
}


def full_label(name: str) -> str:
    """Of a metric or a whole section."""
    section, _, key = name.partition(".")
    if not key:
        return TITLES[section].partition(",")[0]
    label = METRICS[name].label
    return f"{TITLES[section]} {label}" if section in ("linking", "zero_shot") else label


def shown(name: str, value: float, signed: bool = False) -> str:
    style = METRICS[name].style
    return format(value, f"+{style.lstrip('+')}" if signed else style)

"""How often contradictions and paraphrases merge, with the detector and on MiniLM distance alone.

python benchmarks/contradictions/measure.py benchmarks/contradictions/held_out.yaml
"""

import argparse
import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML

from voirdire.inputs.settings.consensus import ConsensusSettings
from voirdire.patterns.consensus import (
    ClusteringState,
    find_contradictions,
    load_embedder,
    split_passages,
)
from voirdire.stats.rates import rate

SETTINGS = ConsensusSettings()
COLUMNS = ["MiniLM alone, 0.3", "voirdire, 0.3", "voirdire, any threshold"]


class Outcome(NamedTuple):
    label: str
    kind: str
    drafts: list[str]
    merged: list[bool]  # for each of COLUMNS


def iter_outcomes(path: Path) -> Iterator[Outcome]:
    for label, kinds in YAML(typ="base").load(path).items():
        for kind, pairs in kinds.items():
            for pair in pairs:
                drafts = [text if isinstance(text, str) else " ".join(text) for text in pair]
                yield Outcome(label, kind, drafts, check_merges(drafts))


def check_merges(drafts: list[str]) -> list[bool]:
    embed = load_embedder(SETTINGS.embed_model)
    texts = [part for draft in drafts for part in split_passages(draft)]
    embedded = dict(zip(texts, embed(texts), strict=True))
    state = ClusteringState.from_embeddings(
        drafts, embedded, asyncio.run(find_contradictions(drafts, SETTINGS))
    )
    first, second = embed([truncate_to_window(draft) for draft in drafts])
    return [
        1 - first @ second < 0.3,
        *(len(state.cut_at_threshold(t).clusters) == 1 for t in (0.3, 2)),
    ]


def truncate_to_window(draft: str) -> str:
    """What plain MiniLM reads: it drops everything past 256 tokens."""
    tokenizer = load_embedder(SETTINGS.embed_model).tokenizer
    return tokenizer.decode(tokenizer.encode(draft).ids[:255])


def format_row(name: str, group: list[Outcome]) -> str:
    counts = [sum(column) for column in zip(*(outcome.merged for outcome in group), strict=True)]
    return f"| {name} | {len(group)} | {' | '.join(map(str, counts))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    outcomes = list(iter_outcomes(parser.parse_args().pairs))
    for label in ("contradiction", "paraphrase"):
        group = [outcome for outcome in outcomes if outcome.label == label]
        print(f"\n| {label}s merged | Pairs | {' | '.join(COLUMNS)} |\n|---|---|---|---|---|")
        for kind in dict.fromkeys(outcome.kind for outcome in group):
            print(format_row(kind, [outcome for outcome in group if outcome.kind == kind]))
        print(format_row("all", group), end="\n\n")
        for n, column in enumerate(COLUMNS):
            print(f"{column}: {rate(sum(int(outcome.merged[n]) for outcome in group), len(group))}")
        for outcome in group:
            if outcome.merged[-1] != (label == "paraphrase"):
                print("wrong:", " / ".join(draft[-120:] for draft in outcome.drafts))


if __name__ == "__main__":
    main()

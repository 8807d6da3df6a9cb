"""Accuracy and speed of the built-in judge's designs on a real model.

python benchmarks/critic_designs.py MODEL --out runs/designs
python benchmarks/critic_designs.py MODEL --out runs/designs --table labels.jsonl --rubric r.json

Without --table, it calibrates on the docstring example, which has four criteria.
"""

import argparse
import json
import time
from pathlib import Path

import voirdire


def measure_design(design, arguments):
    directory = arguments.out / design
    if not directory.exists():
        voirdire.init(directory, example="docstrings")
    config = {"model": arguments.model, "critic_design": design}
    (directory / "config.json").write_text(json.dumps(config))
    start = time.perf_counter()
    if arguments.table:
        result = voirdire.agree(
            arguments.table, project=directory, rubric=arguments.rubric, out=directory / "agree"
        )
    else:
        result = voirdire.calibrate(directory, repeats=1)
    print(f"== {design}: {time.perf_counter() - start:.0f} s\n{result}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--table", type=Path)
    parser.add_argument("--rubric", type=lambda path: Path(path).resolve())
    parser.add_argument("--designs", nargs="+", default=["narrow", "together"])
    arguments = parser.parse_args()
    for design in arguments.designs:
        measure_design(design, arguments)


if __name__ == "__main__":
    main()

"""python -m tests.simulation --steps 1000000"""

import logging
import multiprocessing
from collections import Counter
from itertools import count

import typer

from tests.simulation.scenario import simulate

_BATCH = 32  # seeds


def main(steps: int = 1_000_000, first_seed: int = 0, processes: int = 1) -> None:
    """Simulate one seed after another, checking every answer and recounting all ownership at every step."""
    logging.disable()  # steps fail on purpose
    seen = Counter()
    with multiprocessing.Pool(processes) as pool:
        for seed in count(first_seed, _BATCH):
            seen = sum(pool.map(simulate, range(seed, seed + _BATCH), 1), seen)
            typer.echo(f"{seen['steps']:,} steps\r", nl=False, err=True)
            if seen["steps"] >= steps:
                break
    print(f"{seen.pop('steps'):,} steps, on seeds {first_seed} to {seed + _BATCH - 1}, and no fault.")
    print("Tokens are counted by where they were found; with 'state', for a model that has checkpoints.")
    for name, number in sorted(seen.items()):
        print(f"{number:>12,}  {name}")


if __name__ == "__main__":
    typer.run(main)

"""Whether the processes that a launcher has started train one model, or one each."""

import argparse
import os
import sys

from gputensor.core.collectives import DistributedError
from gputensor.core.ranks import Ranks, job, known_ranks
from gputensor.distributed.startup import join, launched_ranks


def joined_ranks(arguments: argparse.Namespace) -> Ranks:
    if job.ranks is None:
        _join_unless_separate(arguments)
    ranks = known_ranks()
    own = ("run", "parser", "device")
    given = [f"{name}={value}" for name, value in vars(arguments).items() if name not in own]
    ranks.agree("train", "flags", given)
    return ranks


def _join_unless_separate(arguments: argparse.Namespace) -> None:
    """srun also starts sweeps, and shells. As --batch is the whole batch, a lone run is right."""
    try:
        ranks = launched_ranks("train")
    except DistributedError as error:
        if arguments.shard_optimizer:
            raise
        print(f"gputensor: warning: {error}. This is a separate run", file=sys.stderr)
        return
    if ranks is None:
        return
    folder = None if arguments.shard_optimizer or not arguments.out else arguments.out
    folders = ranks.share("train", folder and os.path.abspath(folder))
    if len(set(folders) - {None}) < ranks.size:
        join(ranks, arguments.device)
        return
    if ranks.rank == 0:
        print(f"gputensor: {ranks.size} separate runs, as each has its own --out", file=sys.stderr)
    ranks.disband()

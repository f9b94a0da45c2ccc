"""The ``avalanche-subspace`` command. Heavy modules are imported only by the commands that need them."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from avalanche_subspace.experiments.config import catalog
from avalanche_subspace.experiments.config.yaml_files import parse_overrides
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.folder import OutputFolder
from avalanche_subspace.experiments.request import Request, carry_out

FAILED, MISUSED, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, overrides = parser.parse_known_args(argv)
    if arguments.command == "run":
        # An override typed after one of these lists has been taken for an item of it.
        for items in (arguments.methods, arguments.seeds):
            overrides += [item for item in items if "=" in item]
            items[:] = [part for item in items if "=" not in item for part in item.split(",") if part]
    for extra in overrides:
        if arguments.command != "run" or extra.startswith("-") or "=" not in extra:
            parser.error(f"unrecognized argument {extra}. An override of run has the form optimizer.lr=0.1")
    try:
        if arguments.command == "list":
            print(catalog.listing())
            return 0
        if arguments.command == "report":
            from avalanche_subspace.experiments.report.writing import show_report

            show_report(arguments.folder, arguments.baseline)
            return 0
        if arguments.command == "status":
            from avalanche_subspace.experiments.report.status import status

            print(status(OutputFolder(arguments.folder)))
            return 0
        return FAILED if carry_out(_request(arguments, overrides)) else 0
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return MISUSED if isinstance(error, UsageError) else FAILED
    except KeyboardInterrupt:
        print("\nInterrupted. The same command goes on from the last finished experience.", file=sys.stderr)
        return INTERRUPTED


def _request(arguments: argparse.Namespace, overrides: list[str]) -> Request:
    seeds = [f"seeds=[{', '.join(arguments.seeds)}]"] if arguments.seeds else []
    return Request(
        catalog.find_config(arguments.config),
        arguments.output,
        parse_overrides([*overrides, *seeds]),
        tuple(arguments.methods),
        arguments.jobs,
        arguments.processes,
        "slurm" if arguments.slurm else None,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="avalanche-subspace", description="Compare continual-learning methods on Avalanche's benchmarks."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="show the shipped configs, with their purpose and cost")

    run = commands.add_parser(
        "run",
        help="run a config, or go on with it, and write its report",
        usage="%(prog)s CONFIG --output DIR [options] [KEY=VALUE ...]",
        epilog="KEY=VALUE overrides a setting, as in optimizer.lr=0.1 or methods.bulk.plugins.0.k=5.",
    )
    run.add_argument("config", metavar="CONFIG", help="a YAML file, or a shipped name such as quickstart")
    run.add_argument("--output", metavar="DIR", type=Path, required=True, help="the folder for the runs")
    run.add_argument("--methods", metavar="NAME", nargs="+", default=[], help="run only these methods")
    run.add_argument("--seeds", metavar="N", nargs="+", default=[], help="use these training seeds")
    run.add_argument("--processes", metavar="N", type=int, default=1, help="processes or GPUs for each run")
    where = run.add_mutually_exclusive_group()
    where.add_argument("--jobs", metavar="N", type=int, default=1, help="runs at a time on this machine")
    where.add_argument("--slurm", action="store_true", help="submit the runs to Slurm and wait for them")

    status = commands.add_parser("status", help="show what has finished, what is running and the time left")
    status.add_argument("folder", metavar="DIR", type=Path, help="the output folder of a run")

    report = commands.add_parser("report", help="write the tables and figures of the finished runs")
    report.add_argument("folder", metavar="DIR", type=Path, help="the output folder of a run")
    report.add_argument("--baseline", metavar="NAME", help="the method to take paired differences against")
    return parser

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

EXIT_FAILED = 1
EXIT_USAGE = 2  # As argparse exits.
EXIT_INTERRUPTED = 130  # As a shell reports Ctrl-C.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments, overrides = _parse(argv)
    try:
        return _dispatch(arguments, overrides)
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILED
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes from the last finished experience.", file=sys.stderr)
        return EXIT_INTERRUPTED


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    """Return the parsed options, and the ``KEY=VALUE`` overrides."""
    parser = _parser()
    arguments, overrides = parser.parse_known_args(argv)
    if arguments.command == "run":
        # argparse takes an override that follows one of these lists for an item of the list.
        overrides += [word for word in (*arguments.methods, *arguments.seeds) if "=" in word]
        arguments.methods = _list_items(arguments.methods)
        arguments.seeds = _list_items(arguments.seeds)
    for extra in overrides:
        if arguments.command != "run" or extra.startswith("-") or "=" not in extra:
            parser.error(f"unrecognized argument {extra}. An override of run has the form optimizer.lr=0.1")
    return arguments, overrides


def _list_items(words: list[str]) -> list[str]:
    """Drop the overrides, and split the other words at commas."""
    return [item for word in words if "=" not in word for item in word.split(",") if item]


def _dispatch(arguments: argparse.Namespace, overrides: list[str]) -> int:
    if arguments.command == "list":
        print(catalog.listing())
    elif arguments.command == "report":
        from avalanche_subspace.experiments.report.writing import show_report

        show_report(arguments.folder, arguments.baseline)
    elif arguments.command == "status":
        from avalanche_subspace.experiments.report.status import status

        print(status(OutputFolder(arguments.folder)))
    else:
        failures = carry_out(_request(arguments, overrides))
        if failures:
            return EXIT_FAILED
    return 0


def _request(arguments: argparse.Namespace, overrides: list[str]) -> Request:
    seeds = [f"seeds=[{', '.join(arguments.seeds)}]"] if arguments.seeds else []
    return Request(
        config=catalog.find_config(arguments.config),
        output=arguments.output,
        overrides=parse_overrides([*overrides, *seeds]),
        methods=tuple(arguments.methods),
        jobs=arguments.jobs,
        processes=arguments.processes,
        cluster="slurm" if arguments.slurm else None,
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="avalanche-subspace", description="Compare continual-learning methods on Avalanche's benchmarks."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="show the shipped configs, with their purpose and cost")

    run = commands.add_parser(
        "run",
        help="run or resume a config, and write its report",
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

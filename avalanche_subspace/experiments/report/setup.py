"""The parts of a report that say what was run, so that it can be read alone."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from avalanche_subspace.experiments.config.yaml_files import read_yaml
from avalanche_subspace.experiments.records import Hardware
from avalanche_subspace.experiments.report import tables
from avalanche_subspace.experiments.report.results import Draw, Variant

_SCENARIOS = {
    "class-incremental": "One head must tell all classes apart, so plain training usually "
    "keeps only the last experience's classes.",
    "task-incremental": "Each sample comes with the number of its task.",
    "domain-incremental": "Every experience has the same classes, and no task number.",
}
_SECTIONS = (
    "model",
    "optimizer",
    "scheduler",
    "training",
    "accumulate",
    "clip_gradient_norm",
    "early_stopping",
)
_UNREMARKABLE = ("eval_mb_size", "eval_every", "peval_mode", "progress", "verify")


def setup(variants: Sequence[Variant]) -> list[str]:
    configs = {variant.label: config for variant in variants if (config := read_yaml(variant.first.config))}
    if not configs:
        return []
    pooled = dict.fromkeys(
        ("seed", "fixed_class_order") if any(order for v in variants for order, _ in v.results) else ()
    )
    benchmarks = (_text(config["benchmark"] | pooled) for config in configs.values())
    lines = [f"Benchmark: {text}" for text in dict.fromkeys(benchmarks)]
    lines += dict.fromkeys(f"Shortened to {_extent(c)}." for c in configs.values() if c.get("shortened"))
    scenarios = (result["scenario"] for variant in variants for result in variant.results.values())
    lines += [
        f"Scenario: {name}. {_SCENARIOS.get(name, '')}" for name in dict.fromkeys(filter(None, scenarios))
    ]
    values = {
        key: {
            label: _text(config.get(key, 1 if key == "accumulate" else None))
            for label, config in configs.items()
        }
        for key in _SECTIONS
    }
    shared = {key: texts for key, each in values.items() if len(texts := set(each.values())) == 1}
    lines += [
        f"{key.capitalize().replace('_', ' ')}: {text}"
        for key, [text] in shared.items()
        if text not in ("", "1")
    ]
    for label, config in configs.items():
        [method] = config["methods"].values()
        own = [f"{key} {values[key][label]}" for key in values if key not in shared and values[key][label]]
        parts = " + ".join(map(_text, [method["strategy"], *method["plugins"]]))
        lines.append(f"Method {label}: {'; '.join([parts, *own])}")
    return ["## Setup", "\n".join(f"- {tables.escape_markdown(line)}" for line in lines)]


def search_protocol(trials: Sequence[Variant]) -> list[str]:
    if not trials:
        return []
    config, draws = read_yaml(trials[0].first.config), [draw for trial in trials for draw in trial.results]
    orders = f" and the orders {_orders(draws)}" if _orders(draws) else ""
    text = (
        f"The grids ran on the seeds {', '.join(map(str, sorted({seed for _, seed in draws})))}{orders}, "
        f"with "
        f"{_extent(config)}. They were ranked on {config['validation']:.0%} of the training samples, held "
        f"out."
    )
    return ["## Search", tables.escape_markdown(text)]


def _orders(draws: Iterable[Draw]) -> str:
    return ", ".join(dict.fromkeys(order.removeprefix("benchmark.seed=") for order, _ in draws))


def _extent(config: Any) -> str:
    short = {"share": 1, "experiences": None} | (config.get("shortened") or {})
    experiences = f"the first {short['experiences']}" if short["experiences"] else "all"
    return f"{short['share']:.0%} of the training data of {experiences} experiences"


def _text(value: Any) -> str:
    """Arguments that are off or empty are left out."""
    if isinstance(value, dict):
        shown = {
            k: v
            for k, v in value.items()
            if k not in ("type", *_UNREMARKABLE) and v is not None and v is not False
        }
        arguments = ", ".join(f"{key}={_text(each)}" for key, each in shown.items())
        return f"{value['type']}({arguments})".removesuffix("()") if "type" in value else arguments
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value[:10]))}{', …' * (len(value) > 10)}]"
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def origin(variants: Sequence[Variant]) -> list[str]:
    results = [result for variant in variants for result in variant.results.values()]
    facts = {
        "Seeds": map(str, sorted({result["seed"] for result in results})),
        "Orders": [_orders(draw for variant in variants for draw in variant.results) or "one"],
        "Hardware": (_hardware(r["hardware"]) for r in results),
        "Commit": (str(result["commit"] or "unknown") for result in results),
        "Versions": (", ".join(map(" ".join, result["versions"].items())) for result in results),
    }
    lines = [
        f"- {name}: {tables.escape_markdown('; '.join(dict.fromkeys(values)))}"
        for name, values in facts.items()
    ]
    if len({(r["hardware"]["processor"], r["hardware"]["device"]) for r in results}) > 1:
        lines.append("- The runs were made on different hardware, so their times cannot be compared.")
    return ["## Origin", "\n".join([*lines, "- Settings: each run's `config.yaml`"])]


def _hardware(facts: Hardware) -> str:
    several = " in each of {processes} processes" if facts["processes"] > 1 else ""
    several += ", in {precision}" if "precision" in facts else ""
    return ("{processor}, device {device}, {threads} thread(s)" + several).format(**facts)

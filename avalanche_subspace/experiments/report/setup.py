"""The parts of a report that say what was run, so that it can be read alone."""

import json
from collections.abc import Sequence
from typing import Any

from avalanche_subspace.experiments.config.yaml_files import read_yaml
from avalanche_subspace.experiments.records import Hardware
from avalanche_subspace.experiments.report import tables
from avalanche_subspace.experiments.report.results import Variant

_SCENARIOS = {
    "class-incremental": "One head must tell all classes apart, so a method that replays no samples usually "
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
    lines = [f"Benchmark: {text}" for text in dict.fromkeys(_text(c["benchmark"]) for c in configs.values())]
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

import pytest

from avalanche_subspace.experiments.config import catalog
from avalanche_subspace.experiments.config.plan import expand
from avalanche_subspace.experiments.config.schema import load_config
from avalanche_subspace.experiments.config.yaml_files import dump_yaml, parse_overrides, parse_yaml
from avalanche_subspace.experiments.errors import UsageError
from avalanche_subspace.experiments.launch.check import check_names, try_building
from avalanche_subspace.experiments.launch.ineffective import check_ineffective_settings
from tests.experiments.helpers import USER, write_config

CLEAN = """\
description: café
benchmark: {type: SplitDigits, n_experiences: 5}
model: {type: MLP, input_size: 64}
optimizer:
  type: SGD
  lr: 0.001
training: {train_epochs: 10}
seeds: [1]
methods:
  ewc:
    strategy: {type: EWC, ewc_lambda: 100}
    plugins: [{type: HessianSpectrumPlugin, k: 2, trace: true}]
"""


def runs_of(tmp_path, content, *overrides):
    path = tmp_path / "config.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return check_names(expand(load_config(path, parse_overrides(overrides))))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "# a comment\n---\n" + CLEAN.replace("0.001", "0.001   # another"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", "1E-03"),
        CLEAN.replace("0.001", '"1e-3"')
        .replace("100", "'100'")
        .replace("[1]", "['1']")
        .replace("k: 2", 'k: "2"'),
        CLEAN.replace("10}", "010}"),
        CLEAN.replace("10}", "1e1}"),
        CLEAN.replace("true", "yes"),
        CLEAN.replace("[1]", "1"),
    ],
)
def test_a_config_as_people_save_it_is_the_clean_one(tmp_path, content):
    assert repr(runs_of(tmp_path, content)) == repr(runs_of(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds:", "seed:", "unknown key 'seed'. Did you mean 'seeds'"),
        ("strategy:", "stratgy:", "methods.ewc.stratgy: .*Did you mean 'strategy'"),
        ("train_epochs", "epochs", "training.epochs: .*Did you mean 'train_epochs'"),
        ("lr:", "lrr:", "optimizer.lrr: .*Did you mean 'lr'"),
        ("trace:", "traec:", r"methods.ewc.plugins.0.traec: .*Did you mean 'trace'"),
        ("type: EWC", "type: EWCC", "unknown strategy 'EWCC'. Did you mean 'EWC'"),
        ("type: SGD", "type: sgd", "Did you mean 'SGD'"),
        ("type: MLP", "type: nowhere.Net", "cannot import nowhere.Net"),
        ("type: MLP", "name: MLP", "model: needs a name under the key 'type'"),
        ("0.001", "fast", "optimizer.lr: .*number.*'fast'"),
        ("0.001", "0,001", "optimizer.lr: .*number.*'0,001'"),
        ("0.001", "true", "optimizer.lr: .*number"),
        ("10}", "2.5}", "training.train_epochs: .*integer"),
        ("10}", "0}", "train_epochs: must be at least 1"),
        ("[1]", "[1, 1]", "seeds: a seed is given twice"),
        (", ewc_lambda: 100", "", "EWC needs the key 'ewc_lambda'"),
        ("  lr: 0.001", "  lr: 0.001\n  lr: 0.1", "duplicate key 'lr', on lines 6 and 7"),
        ("  lr:", "\tlr:", "line 6"),
        ("café", "!!python/object/apply:os.getcwd []", "not valid YAML"),
        ("seeds: [1]", "early_stopping: {patience: 2}", "early_stopping: .*Set validation"),
        ("seeds: [1]", "loggers: [{type: CSVLogger, log_folder: x}]", "the runner gives this argument"),
        ("MLP, input_size: 64", f"{USER}.untyped, bn: no", "model.bn: no would be passed as text"),
        ("100}", "100, train_epochs: 2}\n    grid: {training.train_epochs: [1, 3]}", "has no effect"),
        ("seeds: [1]", "baseline: ewcc", "baseline: .*Did you mean 'ewc'"),
        ("seeds: [1]", "grid: {optimizer.lrr: [1, 2]}", "Did you mean 'lr'"),
        ("seeds: [1]", "grid: {optimiser.lr: [1, 2]}", "Did you mean 'optimizer'"),
        ("seeds: [1]", "grid: {optimizer.lr: [0.1, '1e-1']}", "optimizer.lr=0.1 twice"),
        *[
            ("ewc:", f"{name}:", "cannot name a folder")
            for name in ("../x", "a|b", "/tmp/x", "figures", "'=1'", "..")
        ],
    ],
)
def test_mistakes_are_named(tmp_path, old, new, message):
    with pytest.raises(UsageError, match=message):
        runs_of(tmp_path, CLEAN.replace(old, new))


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(UsageError, match="not UTF-8"):
        runs_of(tmp_path, CLEAN.encode("cp1252"))


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
HUGE_GRID = "grid: {" + "".join(f"k{i}: [1, 2, 3, 4], " for i in range(40)) + "}"


@pytest.mark.parametrize(
    "addition",
    ["#" * 100_001, LAUGHS, "a: &a [*a]", "a: " + "[" * 40_000, HUGE_GRID],
    ids=lambda text: text[:8],
)
def test_limits(tmp_path, addition):
    with pytest.raises(UsageError, match="limit"):
        runs_of(tmp_path, CLEAN + addition)


def test_overrides_and_grids(tmp_path):
    overrides = [
        "optimizer.momentum=9e-1",
        "methods.ewc.plugins.HessianSpectrumPlugin.k=5",
        "seeds=[3, 4]",
        "grid=[{optimizer.lr: [0.1, 0.2]}, {model.width: [7]}]",
        "methods.ewc.grid={strategy.ewc_lambda: [1, 2]}",
    ]
    runs = runs_of(tmp_path, CLEAN, *overrides)
    assert len({run.folder for run in runs}) == len(runs) == 12
    assert runs[1].folder.as_posix() == "ewc/optimizer.lr=0.1,strategy.ewc_lambda=2.0/seed-3"
    assert runs[1].settings.optimizer == {"type": "SGD", "lr": 0.1, "momentum": 0.9}
    assert runs[1].settings.plugins[0]["k"] == 5
    assert (runs[-1].settings.optimizer["lr"], runs[-1].settings.model["width"]) == (0.001, 7)


def test_an_override_of_an_alias_leaves_its_anchor_alone(tmp_path):
    content = CLEAN.replace("strategy: {", "strategy: &ewc {") + "  other: {strategy: *ewc}"
    runs = runs_of(tmp_path, content, "methods.other.strategy.ewc_lambda=1")
    assert [run.settings.strategy["ewc_lambda"] for run in runs] == [100, 1]


def test_a_grid_value_stays_inside_its_folder(tmp_path):
    for run in runs_of(tmp_path, CLEAN, f"grid={{strategy.mode: ['/../../x', {'y' * 300}]}}"):
        assert len(run.folder.parts) == 3
        assert len(run.folder.parts[1]) <= 120


def test_what_is_written_reads_back():
    data = {"no": ["1e-3", 1e-3, 1e-20, "010", "null", None, "", float("inf"), "2024-01-01", True, "é"]}
    assert parse_yaml(dump_yaml(data), "text") == data


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"methods": {"fine": {}, "last": {"plugins": ["EOPCPlugin"]}}},
            "method last.*needs a replay memory",
        ),
        ({"model": {"type": "MLP"}}, r"does not run on inputs of shape \(1, 8, 8\)"),
        ({"model": {"type": "MLP", "input_size": 64, "classes": 4}}, "4 outputs.*10 classes"),
        ({"optimizer": {"type": "SGD", "lr": -1}}, "optimizer: .*learning rate"),
        ({"methods": {"a": {"plugins": [{"type": "HessianSpectrumPlugin", "k": 0}]}}}, "k must be"),
        ({"methods": {"a": {"plugins": [f"{USER}.Unsaveable"]}}}, "cannot be saved"),
        ({"methods": {"a": {"strategy": "DER", "model": {"classes": None}}}}, "head of fixed size"),
        ({"benchmark": {"type": "SplitNpz", "path": "missing.npz", "n_experiences": 2}}, "missing.npz"),
        ({"device": "cuda:63"}, "has no cuda:63"),
    ],
)
def test_what_only_building_shows_is_found_before_training(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        try_building(check_names(expand(load_config(write_config(tmp_path, **changes)))), True)


@pytest.mark.parametrize(
    ("name", "files"),
    [("SplitMNIST", "train-images-idx3-ubyte.*MNIST/raw"), ("SplitCIFAR100", "cifar-100-python")],
)
def test_a_failed_download_says_which_files_go_where(tmp_path, monkeypatch, name, files):
    from urllib.error import URLError

    def offline(*args, **kwargs):
        raise URLError("no network")

    for module in ("mnist", "cifar"):
        monkeypatch.setattr(f"torchvision.datasets.{module}.download_and_extract_archive", offline)
    benchmark = {"type": name, "n_experiences": 5, "dataset_root": str(tmp_path / "data")}
    with pytest.raises(UsageError, match=files) as error:
        try_building(check_names(expand(load_config(write_config(tmp_path, benchmark=benchmark)))), True)
    assert str(tmp_path / "data") in str(error.value)


@pytest.mark.parametrize("name", catalog.shipped())
def test_the_shipped_configs_are_valid_and_listed(name):
    config = load_config(catalog.find_config(name))
    assert check_names(expand(config))
    assert f"{name}  ({config.cost})" in catalog.listing()


def test_names_that_look_like_numbers_stay_as_typed(tmp_path):
    runs = runs_of(tmp_path, CLEAN + "  1.1: {}\n  1.10: {}\nbaseline: 1.10")
    assert [run.method for run in runs] == ["ewc", "1.1", "1.10"]
    assert load_config(tmp_path / "config.yaml").baseline == ["1.10"]


def test_a_mistyped_override_makes_no_method(tmp_path):
    with pytest.raises(UsageError, match="Did you mean 'ewc'"):
        runs_of(tmp_path, CLEAN, "methods.ewcc.optimizer.lr=1")
    assert len(runs_of(tmp_path, CLEAN, "methods.ewcc.strategy=Naive")) == 2


def test_a_method_can_drop_what_is_shared(tmp_path):
    shared = "  b: {scheduler: null, clip_gradient_norm: null}\nclip_gradient_norm: 1\nscheduler: ConstantLR"
    runs = runs_of(tmp_path, CLEAN + shared)
    assert [(bool(r.settings.scheduler), r.settings.clip_gradient_norm) for r in runs] == [
        (True, 1),
        (False, None),
    ]


def test_transforms_may_be_bare_names(tmp_path):
    benchmark = "benchmark={type: SplitImageFolder, root: x, n_experiences: 2, eval_transform: [ToTensor]}"
    composed = "benchmark.train_transform={type: Compose, transforms: [ToTensor]}"
    found = runs_of(tmp_path, CLEAN, benchmark, composed)[0].settings.benchmark
    assert (
        found["train_transform"]
        == found["eval_transform"]
        == {"type": "Compose", "transforms": [{"type": "ToTensor"}]}
    )


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([], None),
        (["methods.ewc.optimizer.lr=1"], "optimizer.lr has no effect on ewc"),
        (["rank_by=average_accuracy"], "rank_by has no effect"),
        (["grid={model.width: [1, 2]}"], "shown with its test figures"),
        (["scheduler=ConstantLR", "training.train_epochs=1"], "trains one epoch"),
        (["criterion=MSELoss", "methods.ewc.strategy={type: SCR}"], "has a loss of its own"),
    ],
)
def test_settings_without_their_seeming_effect_are_named(tmp_path, overrides, words):
    runs = runs_of(tmp_path, CLEAN, *overrides)
    changes = parse_overrides(overrides)
    said = check_ineffective_settings(load_config(tmp_path / "config.yaml", changes), list(changes), runs)
    assert [words in line for line in said] == ([True] if words else [])


@pytest.mark.parametrize("name", catalog.shipped())
def test_a_stored_config_with_its_defaults_reads_back_as_the_same_run(tmp_path, name):
    for run in check_names(
        list({r.method: r for r in expand(load_config(catalog.find_config(name)))}.values())
    ):
        assert runs_of(tmp_path, dump_yaml(run.as_config()))[0].resolved == run.resolved


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["methods.LwF={}"], "method LwF would train Naive"),
        (["methods.ewc.optimizer.lr=1", "optimizer.lr=2"], "override optimizer.lr has no effect"),
        (["methods.ewc.model.width=1", "grid={model.width: [1, 2]}"], "would replace that value"),
        (["methods.ewc.criterion=MSELoss", "methods.ewc.strategy={type: SCR}"], "does not train with"),
    ],
)
def test_settings_that_would_mislead_are_refused(tmp_path, overrides, words):
    runs = runs_of(tmp_path, CLEAN, *overrides)
    changes = parse_overrides(overrides)
    with pytest.raises(UsageError, match=words):
        check_ineffective_settings(load_config(tmp_path / "config.yaml", changes), list(changes), runs)

import pytest
import torch

from avalanche_subspace import load_model
from avalanche_subspace.datasets import SplitText
from avalanche_subspace.experiments.cli import main
from avalanche_subspace.models import PretrainedText, PretrainedVision

transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "card", "fee", "lost", "rate", ","]


@pytest.fixture
def encoder(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=len(WORDS), dim=8, hidden_dim=8, n_layers=1, n_heads=2)
    transformers.DistilBertModel(config).save_pretrained(tmp_path / "encoder")
    transformers.DistilBertTokenizer({w: i for i, w in enumerate(WORDS)}).save_pretrained(
        tmp_path / "encoder"
    )
    return str(tmp_path / "encoder")


def test_padding_changes_no_features(encoder):
    features = PretrainedText(encoder).features.eval()
    torch.testing.assert_close(
        features(torch.tensor([[2, 5, 3, 0, 0], [2, 6, 7, 8, 3]]))[:1], features(torch.tensor([[2, 5, 3]]))
    )


def test_a_csv_file_from_a_spreadsheet_is_read_and_a_broken_one_is_named(tmp_path, encoder):
    file = tmp_path / "texts.csv"
    file.write_text('text,category\r\n"card, lost",NA\r\nfee,01\r\n', encoding="utf-8-sig")
    benchmark = SplitText(file, file, 1, tokenizer=encoder, max_length=6)
    assert benchmark.class_names == ["01", "NA"]
    assert [x.tolist() for x, y, _ in benchmark.train_stream[0].dataset if y == 1] == [[2, 5, 9, 7, 3, 0]]
    for content, message in (
        ("text,category\ncard, lost,a\n", "in quotes"),
        ("text,category\ncard,\n", "empty"),
    ):
        file.write_text(content)
        with pytest.raises(ValueError, match=message):
            SplitText(file, file, 1, tokenizer=encoder)


@pytest.mark.slow
def test_the_text_config_on_a_tiny_encoder(tmp_path, encoder):
    (file := tmp_path / "texts.csv").write_text(
        "text,category\n" + "".join(f"{w} {w},{w}\n" for w in WORDS[5:9] * 3)
    )
    changes = [
        f"benchmark.{s}"
        for s in (f"train_file={file}", f"test_file={file}", f"tokenizer={encoder}", "n_experiences=2")
    ]
    output = ["--output", str(tmp_path / "out")]
    assert main(["run", "banking77_pretrained", *changes, f"model.name={encoder}", "threads=1", *output]) == 0
    start = PretrainedText(encoder).features.state_dict()
    for method, is_frozen in (("frozen", True), ("protection", False)):
        found = load_model(tmp_path / "out" / method / "seed-0").features.state_dict()
        assert all(torch.equal(found[name], tensor) for name, tensor in start.items()) == is_frozen


def test_normalised_images_are_refused_on_any_device(monkeypatch, device):
    network = timm.create_model("test_resnet", num_classes=0)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: network)
    with pytest.raises(ValueError, match=r"in \[0, 1\]"):
        PretrainedVision("any").to(device)(torch.randn(2, 3, 32, 32, device=device))


def test_a_vision_model_does_its_own_preprocessing(monkeypatch):
    network = timm.create_model("test_resnet", num_classes=0).eval()
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: network)
    model, x = PretrainedVision("any", frozen=True, image_size=32).train(), torch.rand(2, 3, 32, 32)
    mean, deviation = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    assert not network.training and not any(parameter.requires_grad for parameter in network.parameters())
    torch.testing.assert_close(model.features(x), network((x - mean) / deviation))
    with pytest.raises(ValueError, match=r"in \[0, 1\]"):  # A CPU checks the later batches too.
        model(x - 0.5)

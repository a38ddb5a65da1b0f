"""The rule, and exact resumes, on the objects of libraries that people train with."""

import pytest
import torch
from helpers import assert_same
from rule import assert_restores, comparable, scrambled
from torch import nn

import h5ckpt

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def network(seed, width=64):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def train(model, optimizer, steps):
    for number in steps:
        optimizer.zero_grad()
        model(torch.linspace(-1, number, 64).expand(2, 64)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("wrap", [lambda layer: layer, h5ckpt.AppState], ids=["module", "app"])
@pytest.mark.parametrize("kind", ["nf4", "nested nf4", "int8"])
def test_bitsandbytes_layers(path, kind, wrap):
    bnb = pytest.importorskip("bitsandbytes")

    def build(seed):
        torch.manual_seed(seed)
        if kind == "int8":
            return nn.Sequential(bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False)).to("cpu")
        return nn.Sequential(bnb.nn.Linear4bit(64, 64, quant_type="nf4", compress_statistics="nested" in kind)).to(
            "cpu"
        )

    source, target, batch = build(0), build(1), torch.randn(2, 64)
    assert source[0].weight.element_size() == 1
    assert_restores(wrap(source), wrap(target), path)
    assert_same(target(batch), source(batch))


@pytest.mark.parametrize("steps_before", [0, 1], ids=["fresh", "used"])
@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_8_bit_optimizers(path, library, steps_before):
    kind = pytest.importorskip(f"{library}.optim").AdamW8bit
    source, target = (h5ckpt.AppState(model, kind(model.parameters())) for model in map(network, (0, 1)))
    with torch.compiler.set_stance("force_eager"):
        train(source.model, source.optimizer, range(2))
        train(target.model, target.optimizer, range(steps_before))
        assert_restores(source, target, path)
        for app in (source, target):
            train(app.model, app.optimizer, range(2, 4))
    assert_same(comparable(target.state_dict()), comparable(source.state_dict()))


def test_torchao_weights(path):
    quantization = pytest.importorskip("torchao.quantization")
    source, target, batch = network(0), network(1), torch.randn(2, 64)
    for model in (source, target):
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    assert hasattr(source[0].weight, "__tensor_flatten__")
    assert_restores(source, target, path)
    assert_same(target(batch), source(batch))


@pytest.mark.parametrize("use_dora", [False, True])
def test_peft_models(path, use_dora):
    peft = pytest.importorskip("peft")
    options = {"r": 2, "target_modules": ["0"], "modules_to_save": ["2"], "use_dora": use_dora}
    source, target = (peft.get_peft_model(network(seed), peft.LoraConfig(**options)) for seed in (0, 1))
    assert_restores(scrambled(source), target, path)
    assert_same(target(batch := torch.randn(2, 64)), source(batch))


def test_torchdata_loaders(path):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    source, target = (
        kind(range(20), 2, shuffle=True, generator=torch.Generator().manual_seed(seed)) for seed in (0, 1)
    )
    batches = iter(source)
    next(batches), next(batches)
    h5ckpt.save({"loader": source}, path)
    assert h5ckpt.load_into({"loader": target}, path) == ([], [])
    assert target.state_dict()["_num_yielded"] == 2
    assert_same(list(target), list(batches))

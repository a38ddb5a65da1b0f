"""An export opens with the trained weights, or is refused."""

import pytest
import torch
from helpers import assert_same_tensors, cli
from torch import nn

import h5ckpt

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 9}


def new_model(folder, kind="llama"):
    config = transformers.AutoConfig.for_model(kind, num_key_value_heads=2, tie_word_embeddings=True, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    return model


def export(folder, state, *options):
    h5ckpt.save(state, folder / "step-1.h5")
    return cli("convert", folder / "step-1.h5", folder / "release", "--max-shard-size", "5GB", *options)


def with_compiled_blocks(model):
    model.model.layers[0] = torch.compile(model.model.layers[0])
    return {"model": torch.compile(model).state_dict()}


WRAPPERS = {
    "compiled": with_compiled_blocks,
    "averaged": lambda model: {"model": torch.optim.swa_utils.AveragedModel(model).state_dict()},
    "lightning": lambda model: {"state_dict": nn.ModuleDict({"model": model, "loss": nn.Linear(1, 1)}).state_dict()},
    "branch": lambda model: {"net": model},
}


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_known_wrappers_are_stripped(tmp_path, wrapper, kind):
    expected = dict((model := new_model(tmp_path, kind)).state_dict())
    assert export(tmp_path, WRAPPERS[wrapper](model)) == 0
    assert_same_tensors(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "release").state_dict(), expected)


def test_transformers_own_spelling_of_the_names_passes(tmp_path):
    new_model(tmp_path, "mixtral").save_pretrained(tmp_path / "saved")
    assert cli("convert", tmp_path / "saved", tmp_path / "release", "--max-shard-size", "5GB") == 0


def test_what_would_open_with_random_weights_is_refused(tmp_path, capsys):
    model = new_model(tmp_path)
    partial = {name: weight for name, weight in model.state_dict().items() if "up_proj" not in name}
    assert export(tmp_path, partial) == 2 and "lacks 'model.layers.0.mlp.up_proj.weight'" in capsys.readouterr().err
    assert export(tmp_path, both := {"student": model, "teacher": model}) == 2 and "--root" in capsys.readouterr().err
    assert not (tmp_path / "release").exists() and export(tmp_path, both, "--root", "student") == 0


def test_a_peft_model_gives_its_adapter_beside_its_config(tmp_path, capsys):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
    tuned = peft.get_peft_model(new_model(tmp_path), config)
    assert export(tmp_path, {"model": tuned}) == 2 and "merge_and_unload" in capsys.readouterr().err
    config.save_pretrained(tmp_path)
    assert export(tmp_path, {"model": tuned}) == 0
    opened = peft.PeftModel.from_pretrained(new_model(tmp_path), tmp_path / "release")
    assert_same_tensors(peft.get_peft_model_state_dict(opened), peft.get_peft_model_state_dict(tuned))

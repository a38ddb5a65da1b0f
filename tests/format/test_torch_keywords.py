"""`save` and `load` can be called as torch's are."""

import fractions
import pickle

import pytest
import torch
import user_classes as classes

import h5ckpt


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


@pytest.mark.parametrize("keywords", [{"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}], ids=str)
@pytest.mark.parametrize("save", [h5ckpt.save, h5ckpt.async_save, h5ckpt.Saver().save, h5ckpt.Saver().async_save])
def test_the_keywords_of_torch_save_are_taken(path, save, keywords):
    save(obj={"step": 3}, f=path, **keywords)
    assert h5ckpt.load(f=path) == torch.load(path, weights_only=False) == {"step": 3}


@pytest.mark.parametrize("save", [h5ckpt.save, h5ckpt.async_save])
def test_another_pickle_module(path, save):
    dill = pytest.importorskip("dill")
    save({"double": lambda x: 2 * x, "w": torch.ones(2)}, path, dill)
    for load in (torch.load, h5ckpt.load):
        assert load(path, None, dill, weights_only=False)["double"](4) == 8


@pytest.mark.parametrize("save", [torch.save, h5ckpt.save])
def test_weights_only_is_as_in_torch_whoever_wrote_the_file(path, save):
    save({"share": fractions.Fraction(1, 3)}, path)
    assert h5ckpt.load(path, weights_only=False) == {"share": fractions.Fraction(1, 3)}
    with pytest.raises(pickle.UnpicklingError) as refusal:
        h5ckpt.load(path, weights_only=True)
    assert isinstance(refusal.value, h5ckpt.CheckpointError)
    save(classes.Opaque(3), path)
    with torch.serialization.safe_globals([classes.Opaque]):
        assert h5ckpt.load(path, weights_only=True).value == 3


def test_a_wrong_keyword_is_named_with_the_right_ones(path):
    for call in (lambda: h5ckpt.CheckpointManager(path, max_to_keep=3), lambda: h5ckpt.save(1, path, max_to_keep=3)):
        with pytest.raises(TypeError, match="^unexpected keyword argument 'max_to_keep'.*compression"):
            call()


class Calibrated(torch.Tensor):
    """Its pickled state is not a dict."""

    def __getstate__(self):
        return "first version", self.gain

    def __setstate__(self, state):
        self.gain = state[1]


class Slotted(torch.Tensor):
    __slots__ = ("gain",)


@pytest.mark.filterwarnings("ignore::h5ckpt.PickleWarning")
@pytest.mark.parametrize("kind", [Calibrated, Slotted])
@pytest.mark.parametrize(("save", "name"), [(torch.save, "a.pt"), (h5ckpt.save, "a.pt"), (h5ckpt.save, "a.h5")])
def test_a_tensor_subclass_keeps_a_state_of_its_own(tmp_path, kind, save, name):
    (weight := torch.arange(3.0).as_subclass(kind)).gain = 0.5
    save({"weight": weight}, tmp_path / name)
    with torch.serialization.safe_globals([kind]):
        h5ckpt.verify(tmp_path / name)
        assert h5ckpt.load(tmp_path / name, "cpu", allow_pickle=save is h5ckpt.save)["weight"].gain == 0.5

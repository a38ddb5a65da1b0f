"""Other libraries."""

import os

import pytest
import torch
from scenarios import clobber, net, ref, same

import h5ckpt


def test_safetensors(trip, tmp_path):
    st = pytest.importorskip("safetensors.torch")
    sd = net().state_dict()
    st.save_file(dict(trip(sd)), tmp_path / "m.safetensors")
    same(st.load_file(tmp_path / "m.safetensors"), dict(sd))


def test_accelerate(trip, path):
    utils = pytest.importorskip("accelerate.utils")
    src = net().eval()
    sd = trip(src.state_dict())
    with torch.device("meta"):
        dst = net().eval()
    for name, value in sd.items():
        utils.set_module_tensor_to_device(dst, name, "cpu", value=value)
    clobber(path)
    same(dst.state_dict(), src.state_dict())


def test_transformers_from_pretrained(trip, path):
    tf = pytest.importorskip("transformers")
    config = tf.GPT2Config(
        n_layer=1, n_head=2, n_embd=32, vocab_size=640, n_positions=16, bos_token_id=0, eos_token_id=0
    )
    src = tf.GPT2LMHeadModel(config).eval()
    dst = tf.GPT2LMHeadModel.from_pretrained(None, config=config, state_dict=trip(src.state_dict()))
    clobber(path)
    x = torch.arange(8)[None]
    same(dst(x).logits, src(x).logits)
    assert dst.lm_head.weight is dst.transformer.wte.weight


@pytest.mark.filterwarnings("ignore")
def test_lightning_resume(mode, path):
    L = pytest.importorskip("lightning.pytorch")

    class IO(L.plugins.io.CheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            h5ckpt.save(checkpoint, path)

        def load_checkpoint(self, path, map_location=None, weights_only=None):
            return h5ckpt.load(path, map_location=mode)

        def remove_checkpoint(self, path):
            os.remove(path)

    class Model(L.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.net = net(seed)
            self.net[2].p = 0.0

        def training_step(self, batch, index):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            opt = torch.optim.AdamW(self.parameters(), lr=1e-2)
            return [opt], [torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)]

    def fit(seed, epochs, ckpt_path=None):
        model = Model(seed)
        trainer = L.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            plugins=[IO()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=os.path.dirname(path),
        )
        trainer.fit(model, torch.utils.data.DataLoader(ref()[:16].sin(), batch_size=8), ckpt_path=ckpt_path)
        return model, trainer

    fit(0, 1)[1].save_checkpoint(path)
    same(fit(1, 3, path)[0].state_dict(), fit(0, 3)[0].state_dict())

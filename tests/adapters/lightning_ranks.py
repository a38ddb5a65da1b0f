"""Run as a program: trains on two ranks with a slow disk, resumes, and checks the best checkpoint on each rank."""

import os
import sys
import time

import lightning.pytorch as pl
import torch
from helpers import assert_same
from test_lightning import Model, batches, make_trainer

import h5ckpt

rename = os.replace
# Late commits show up any rank, or the parent of spawned ones, that reads without waiting.
os.replace = lambda *paths: (time.sleep(0.2), rename(*paths))


class Checked(Model):
    def test_step(self, batch, index):
        best = h5ckpt.load(self.trainer.ckpt_path)
        assert best["epoch"] == 1
        assert_same(self.net[0].weight.detach(), best["state_dict"]["net.0.weight"])
        print(f"rank {self.global_rank} has the best weights", flush=True)


def main(folder, start_method):
    def trainer(name, epochs):
        strategy = pl.strategies.DDPStrategy(start_method=start_method, process_group_backend="gloo")
        return make_trainer(os.path.join(folder, name), epochs, strategy=strategy, devices=2)

    broken, resumed, unbroken = Checked(0), Model(1), Model(0)
    first = trainer("broken", 2)
    first.fit(broken, batches())
    first.test(Checked(2), batches(), ckpt_path="best", verbose=False)
    trainer("broken", 4).fit(resumed, batches(), ckpt_path=os.path.join(folder, "broken", "last.ckpt"))
    trainer("unbroken", 4).fit(unbroken, batches())
    assert not torch.equal(unbroken.net[0].weight, Model(0).net[0].weight)
    assert_same(dict(resumed.named_parameters()), dict(unbroken.named_parameters()))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A folder of safetensors files and one h5ckpt file, which is written in the background and appears only when whole."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from h5ckpt._io.local.paths import LocalPath
from h5ckpt._runtime import system
from h5ckpt._save.job import Job
from h5ckpt._save.options import SaveOptions
from h5ckpt._stores.base import Span
from h5ckpt._write.plan import Plan, Written
from h5ckpt._write.safetensors import as_safetensors


class Weights(NamedTuple):
    """What a library was about to write as a safetensors file."""

    file: str
    tensors: Mapping[str, torch.Tensor]
    metadata: Mapping[str, str] | None


class FolderJob(Job):
    """Completes the folder `draft`, which holds its small files already, and then moves it to `final`."""

    def __init__(self, draft: Path, final: Path, weights: Sequence[Weights], states: Mapping[str, Any]) -> None:
        tree = [list(states.values()), [dict(part.tensors) for part in weights]]
        super().__init__(tree, LocalPath(str(final)), SaveOptions())
        self._draft, self._final = draft, final
        self._weights, self._state_names = [part._replace(tensors={}) for part in weights], list(states)

    def encode(self) -> Plan:
        return self.means.encoding.plan(self.obj, self.location.name, self.options)

    def hand_over(self) -> None:
        """The helper process alone could not complete the folder."""

    def note_read(self, spans: Sequence[Span]) -> None:
        """The records of each file are not those that were captured."""

    def deliver(self) -> Written:
        assert self.plan is not None
        self.capture.wait_until_copied()
        whole = self.plan
        states, weights = cast(list[list[Any]], whole.spec.tree)
        nbytes = 0
        for name, node in zip(self._state_names, states, strict=True):
            nbytes += self.write_part(whole.part(node), LocalPath(str(self._draft / name))).nbytes
        for part, node in zip(self._weights, weights, strict=True):
            nbytes += self.write_part(as_safetensors(whole.part(node), part.metadata), LocalPath(part.file)).nbytes
        self.release_payloads()
        _publish(self._draft, self._final)
        return Written(nbytes, 0.0, 0.0)

    def note_written(self) -> None:
        """Further files are still to be written from the staged bytes."""


def _publish(draft: Path, final: Path) -> None:
    for folder, _, names in os.walk(draft):
        for name in names:
            with open(os.path.join(folder, name), "rb+") as file:
                system.sync_file(file.fileno())
        system.sync_folder(folder)
    if not final.exists():
        draft.rename(final)
    elif not system.exchange(str(draft), str(final)):
        final.rename(draft.with_name("replaced"))
        draft.rename(final)
    system.sync_folder(str(final.parent))
    shutil.rmtree(draft.parent, ignore_errors=True)

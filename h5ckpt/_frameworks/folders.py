"""A folder of safetensors files and one h5ckpt file, which is written in the background and appears only when whole."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from h5ckpt._io.local.paths import LocalPath
from h5ckpt._runtime import signals
from h5ckpt._save.requests import SaveRequest, SaverResources
from h5ckpt._write.folder_commit import RenameFolder, require_unchanged
from h5ckpt._write.safetensors import as_safetensors
from h5ckpt._write.saves import Output, SavePlan


class Weights(NamedTuple):
    """What a library was about to write as a safetensors file."""

    file: str
    tensors: Mapping[str, torch.Tensor]
    metadata: Mapping[str, str] | None


def folder_request(draft: Path, final: Path, weights: Sequence[Weights], states: Mapping[str, Any]) -> SaveRequest:
    """Complete the folder `draft`, which holds its small files already, and then move it to `final`."""

    def plan_folder(request: SaveRequest, resources: SaverResources) -> SavePlan:
        whole = signals.interruptibly(lambda: resources.encoder.plan(request.state, place.name, request.options))
        weight_nodes, state_nodes = cast(list[list[Any]], whole.spec.tree)
        outputs = [
            Output(LocalPath(part.file), as_safetensors(whole.select(node), part.metadata))
            for part, node in zip(weights, weight_nodes, strict=True)
        ]
        outputs += [
            Output(LocalPath(str(draft / name)), whole.select(node))
            for name, node in zip(states, state_nodes, strict=True)
        ]
        versions = {file: LocalPath(str(file)).version() for file in draft.iterdir() if file.is_file()}
        return SavePlan(
            place,
            tuple(outputs),
            resources.mode(request.options),
            resources.tuning,
            (RenameFolder(draft, final),),
            replaces=place,
            orphan_checks=(functools.partial(require_unchanged, versions),),
        )

    place = LocalPath(str(final))
    return SaveRequest([[dict(part.tensors) for part in weights], list(states.values())], place, planner=plan_folder)

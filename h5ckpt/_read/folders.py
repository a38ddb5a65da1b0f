"""The one table of what each kind of checkpoint folder holds, and which file commits it."""

import fnmatch
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

from h5ckpt._errors import CheckpointError, CorruptCheckpointError, listed
from h5ckpt._format.containers import HDF5_SUFFIXES, SAFETENSORS_SUFFIXES, Named, named_as
from h5ckpt._format.nodes import Node, select
from h5ckpt._format.shards import INDEX_NAME, OWN_FILES, SHARED_FILE
from h5ckpt._format.spec import HEAD_BYTES, find_seal
from h5ckpt._format.zips import USER_BLOCK
from h5ckpt._read.foreign.torch_files import open_torch_file
from h5ckpt._storage.locations import Place, read_small_file
from h5ckpt._storage.sources import FileReplaced
from h5ckpt._storage.temporaries import SCRATCH_FILE

Globs = tuple[str, ...]

# Holds a checkpoint until it is committed, beside its folder or in it.
DRAFTS = ".h5ckpt-draft"
WHOLE = ".whole"  # the suffix of a file beside a complete draft, which lists the files that it makes obsolete


class FolderLayout(NamedTuple):
    name: str
    commit_file: str  # is written last and removed first, so a folder without it is no checkpoint
    owned: Globs  # the state files, which a save in another layout removes
    needs: tuple[tuple[Globs, Globs], ...] = ()  # a folder with one of the first needs one of the second
    # Stock code reads a folder without its commit file, but not without these. So they go before it, and come after.
    guards: Globs = ()


_WEIGHTS = "*.safetensors*", "*model*", "*.h5", "global_step*"
_OPTIMIZER = "*optimizer*", INDEX_NAME, "global_step*"
# Of Transformers, Accelerate and DeepSpeed. These note NaN and inf, and so show that a run has diverged.
OPTIMIZER_FILES = "optimizer.pt", "optimizer.bin", "optimizer_[0-9]*.bin"
ZERO_FILES = "*_optim_states.pt"

TRAINER = FolderLayout(
    "Transformers",
    "trainer_state.json",
    (INDEX_NAME, "rank-*.h5", "optimizer.pt", "optimizer.bin", "optimizer_0", "pytorch_model_fsdp*"),
    (
        (("config.json", "adapter_config.json"), _WEIGHTS),
        (("scheduler.pt", "rng_state*.pth"), _OPTIMIZER),
        (("optimizer.pt",), ("scheduler.pt",)),
    ),
)
SHARDED = FolderLayout("sharded", INDEX_NAME, (INDEX_NAME, "rank-*.h5"))
ACCELERATE = FolderLayout(
    "Accelerate",
    "random_states_0.pkl",
    (
        *("pytorch_model_fsdp*", "optimizer*.bin", "optimizer_[0-9]", "scheduler*.bin", "random_states_*.pkl"),
        *("custom_checkpoint_*.pkl", "sampler*.bin", "samplers.json", "dl_state_dict*.bin", "scaler.pt"),
    ),
    guards=("model.safetensors", "pytorch_model.bin", "pytorch_model/*_model_states.pt", "optimizer.bin"),
)
ONE_STATE_FILE = FolderLayout("Accelerate", "state.h5", ("state.h5",))  # only earlier releases wrote it
LIGHTNING = FolderLayout("Lightning", "meta.pt", ("meta.pt", ".metadata", "*.distcp"))
DCP = FolderLayout("DCP", ".metadata", (".metadata", "*.distcp"))
DEEPSPEED = FolderLayout("DeepSpeed", "latest", ("latest",))  # it holds a folder for each tag
DEEPSPEED_TAG = FolderLayout("DeepSpeed", "mp_rank_00_model_states.pt", ("*_states.pt",), guards=("*_model_states.pt",))
ZERO_3_TAG = DEEPSPEED_TAG._replace(commit_file=f"zero_pp_rank_0_{DEEPSPEED_TAG.commit_file}")
# A folder with several commit files has the first of these layouts.
LAYOUTS = TRAINER, SHARDED, ACCELERATE, ONE_STATE_FILE, LIGHTNING, DCP, DEEPSPEED, DEEPSPEED_TAG, ZERO_3_TAG
# The file of one rank of DeepSpeed. Below ZeRO 3, the ranks of one model-parallel part share their model states.
_RANK_STATES = re.compile(r"(bf16_)?(?P<rank>zero_pp_rank_\d+_)?(?P<part>mp_rank_\d+)_(?P<kind>model|optim)_states\.pt")


def layout_of(names: Collection[str]) -> FolderLayout | None:
    return next((layout for layout in LAYOUTS if layout.commit_file in names), None)


def matching(names: Iterable[str], globs: Iterable[str]) -> list[str]:
    names = list(names)
    return list(dict.fromkeys(name for glob in globs for name in fnmatch.filter(names, glob)))


def trainer_state_in(folder: Place) -> dict[str, Any]:
    text = read_small_file(file := folder.child(TRAINER.commit_file))
    with suppress(ValueError):
        if isinstance(state := json.loads(text), dict):
            return state
    raise CorruptCheckpointError(f"{file.name} is cut short or damaged. Use an earlier checkpoint.")


def require_whole(folder: Place) -> None:
    """Raise if a file is missing that stock code would silently go on without."""
    if layout_of(names := folder.entries()) is TRAINER:
        trainer_state_in(folder)
    if DRAFTS in names and any(is_half_moved(draft, folder, ACCELERATE) for draft in whole_drafts_in(folder)):
        raise CorruptCheckpointError(
            f"{folder.name} may mix two saves, as the last was cut short. h5ckpt.accelerate.load_state finishes it."
        )
    if layout := layout_of(names):
        for present, needed in layout.needs:
            if (found := matching(names, present)) and not matching(names, needed):
                raise CorruptCheckpointError(
                    f"{folder.name} has {listed(found, 3)}, but nothing like {listed(needed, 3)}. "
                    "Fetch what is missing. To do without it, remove the former too."
                )
        for name in (name for name, size in names.items() if size is None and not name.startswith(".")):
            _require_every_rank(tag := folder.child(name), tag.entries())
    _require_every_rank(folder, names)


def _require_every_rank(tag: Place, names: Collection[str]) -> None:
    """DeepSpeed cannot resume its optimizer, nor under ZeRO 3 its weights, without the files of every rank."""
    files = list(filter(None, map(_RANK_STATES.fullmatch, sorted(names))))
    models = {file["part"]: file for file in files if file["kind"] == "model"}
    present = {file[0].removeprefix("bf16_") for file in files}
    remedy = "Fetch it from its rank's host or from a copy, or use an earlier checkpoint."
    if files and not models:
        raise CorruptCheckpointError(f"{tag.name} lacks its *_model_states.pt. {remedy}")
    for part, model in models.items():
        kinds = ["optim", "model"] if model["rank"] else ["optim"]
        ranks = range(_zero_partitions(tag.child(model[0])))
        for name in (f"zero_pp_rank_{rank}_{part}_{kind}_states.pt" for rank in ranks for kind in kinds):
            if name not in present:
                raise CorruptCheckpointError(f"{tag.name} lacks {name}. {remedy}")


def _zero_partitions(model_states: Place) -> int:
    """Return the number of ranks whose ZeRO files belong in the folder of this file."""
    with closing(model_states.open()) as source:
        try:
            tree = open_torch_file(source, verify=False).checkpoint.spec.tree
        except (CorruptCheckpointError, FileReplaced):
            raise
        except CheckpointError:  # a pickle that only torch can follow
            return 0

    def saved(key: str) -> Node:
        with suppress(CheckpointError):
            return select(tree, key, model_states.name)
        return None

    if saved("param_shapes") is None or saved("ds_config/checkpoint/use_node_local_storage"):
        return 0
    counts = saved("ds_config/zero_optimization/mics_shard_size"), saved("dp_world_size")  # MiCS saves one group
    return next((count for count in counts if isinstance(count, int) and count > 0), 0)


def whole_drafts_in(folder: Place) -> list[Place]:
    """Return the drafts that are complete, and whose files were to be moved one by one."""
    drafts = folder.child(DRAFTS)
    return [drafts.child(name.removesuffix(WHOLE)) for name in drafts.entries() if name.endswith(WHOLE)]


def is_half_moved(draft: Place, final: Place, layout: FolderLayout) -> bool:
    waiting = matching(files_in(draft), (*layout.guards, layout.commit_file))
    return not all(below(final, name).exists() for name in waiting)


def files_in(folder: Place) -> dict[str, int]:
    """Return the size of each file in a folder and below it, by its path from there, without our scratch files."""
    sizes: dict[str, int] = {}
    for name, size in sorted(folder.entries().items()):
        if name == DRAFTS or SCRATCH_FILE.fullmatch(name):
            continue
        if size is None:
            sizes.update((f"{name}/{below}", own) for below, own in files_in(folder.child(name)).items())
        else:
            sizes[name] = size
    return sizes


def below(folder: Place, path: str) -> Place:
    for name in path.split("/"):
        folder = folder.child(name)
    return folder


# Other `.bin`, `.pkl` and `.tar` files may hold anything, so those count if they start as a zip archive does.
_SURE_SUFFIXES = *HDF5_SUFFIXES, *SAFETENSORS_SUFFIXES, ".pt", ".pth", ".ckpt"
# What Transformers and Accelerate write with torch.save.
_FRAMEWORK_FILE = re.compile(
    r"(random_states|custom_checkpoint)_\d+\.pkl"
    r"|(.*pytorch_model|adapter_model|optimizer|scheduler|sampler|dl_state_dict|training_args).*\.bin"
)
_ALWAYS_OPENABLE = "*model*.safetensors", "optimizer.pt", "optimizer.bin", "scheduler.pt", "rng_state*", "step-*"
_SHARD_INDEX = re.compile(r"(?P<stem>[^.]+)\.(safetensors|bin)\.index\.json")


def checkpoints_among(folder: Place, entries: dict[str, int | None]) -> Iterator[Place]:
    """Yield the folder if it is a sharded checkpoint, and then the files that are checkpoints of their own."""
    if SHARDED.commit_file in entries or DCP.commit_file in entries:
        yield folder
    shards = [
        rf"{re.escape(found['stem'])}-\d+-of-\d+\.{found[2]}" for found in map(_SHARD_INDEX.fullmatch, entries) if found
    ]
    is_part = re.compile("|".join([r"\..*", OWN_FILES.pattern, SHARED_FILE.pattern, *shards]))
    for name, size in sorted(entries.items()):
        if size is not None and not is_part.fullmatch(name) and is_checkpoint(folder.child(name)):
            yield folder.child(name)


def checkpoints_in(folder: Place) -> Iterator[Place]:
    yield from checkpoints_among(folder, entries := folder.entries())
    for name, size in sorted(entries.items()):
        if size is None and not name.startswith("."):
            yield from checkpoints_in(folder.child(name))


# A stock `Trainer` stops at a file of this name in a sharded checkpoint. Otherwise it could take weights that a
# callback has put in the folder, and go on with a fresh optimizer.
STOP_FILE = "pytorch_model_fsdp.bin"
STOP_TEXT = "This checkpoint is in index.h5. Resume it with h5ckpt.transformers.H5Trainer, or run `h5ckpt convert`.\n"


def is_always_openable(name: str) -> bool:
    """Return whether the name is that of weights or optimizer state, which we can always open unless it is damaged."""
    return bool(matching([name], _ALWAYS_OPENABLE))


def is_written_by_a_framework(name: str) -> bool:
    """Return whether a file of this name is in a format that we know, whatever objects it holds."""
    globs = (glob for layout in LAYOUTS for glob in (*layout.owned, *layout.guards))
    return bool(_FRAMEWORK_FILE.fullmatch(name) or matching([name], (*globs, *_ALWAYS_OPENABLE)))


def is_checkpoint(file: Place) -> bool:
    if (name := file.basename) == STOP_FILE:
        return file.parent().entries().get(name) != len(STOP_TEXT)
    if name.lower().endswith(_SURE_SUFFIXES) or _FRAMEWORK_FILE.fullmatch(name) or _SHARD_INDEX.fullmatch(name):
        return not name.startswith("tf_model")
    try:
        with closing(file.open()) as source:
            head = source.read(0, HEAD_BYTES)
    except OSError as error:  # verifying it tells why it cannot be read
        return not isinstance(error, FileNotFoundError) and named_as(name) is not Named.OTHER
    return (
        find_seal(head) is not None
        or head.startswith(USER_BLOCK)
        or (named_as(name) is Named.TORCH and head[:2] == b"PK")
    )


_ACCELERATE_FILES = {
    "models": ("model{}.safetensors", "pytorch_model{}.bin"),
    "optimizers": ("optimizer{}.bin",),
    "schedulers": ("scheduler{}.bin",),
}


def member_for(folder: Place, key: str) -> tuple[Place, str]:
    """Return the file that has a key such as "models.0" in Accelerate's stock layout, and the rest of the key."""
    found = re.fullmatch(r"/?(models|optimizers|schedulers|objects)\.(\d+)(?:/(.*))?", key)
    if found is None or not folder.is_folder():
        return folder, key
    folder.wait_for_saves()
    names, number = folder.entries(), int(found[2])
    files = [name.format(f"_{number}" if number else "") for name in _ACCELERATE_FILES.get(found[1], ())]
    if matching(names, ["random_states_*.pkl"]) and latest_of(folder, [SHARDED, ONE_STATE_FILE, ACCELERATE]) in (
        ACCELERATE,
        None,
    ):
        for name in matching(names, files or [f"custom_checkpoint_{number}.pkl"]):
            return folder.child(name), found[3] or ""
    return folder, key


def latest_of(folder: Place, layouts: Iterable[FolderLayout]) -> FolderLayout | None:
    """Stock code and earlier releases leave other layouts in a folder that they save over, so the times decide."""
    found = [layout for layout in layouts if folder.child(layout.commit_file).exists()]
    if len(found) < 2:
        return next(iter(found), None)
    return max(found, key=lambda layout: folder.child(layout.commit_file).modified())

"""Record what a run writes, syncs, renames and removes, and resume from each state that a power cut could leave.

The model is POSIX at its weakest. A file's bytes are safe once the file is synced, and a change to a folder once that
folder is. Of the changes that are not yet safe, any may have reached the disk, whatever their order.
"""

import argparse
import itertools
import os
import random
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from run_soaking import KINDS, Save, random_rules, tapped

import h5ckpt

SAVES_PER_RUN = 12
MOST_STATES_PER_MOMENT = 64
FOLDER = b"a folder"


class Moment(NamedTuple):
    safe: dict[str, bytes | None]  # what each path holds; None for nothing
    unsafe: tuple[tuple[str, bytes | None], ...]  # later changes, in order
    saved: tuple[int, int] | None  # the step and serial number of the last save that was reported


class Recorder:
    """Temporary files are left out, as no reader looks at them."""

    def __init__(self) -> None:
        self.moments = [Moment({}, (), None)]
        self._synced: set[str] = set()  # the files that have not been written since their last sync

    def note(self, **changes: Any) -> None:
        self.moments.append(self.moments[-1]._replace(**changes))

    def tap(self, name: str, path: str, arguments: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        result, now = make(), self.moments[-1]
        if path.endswith("-pending") or ".h5ckpt-job" in path:  # these count only while their writer lives
            return result
        if name in ("pwrite", "ftruncate"):
            assert path.endswith("-tmp"), f"{path} is written in place"
            self._synced.discard(path)
        elif name == "fsync":
            self._synced.add(path)
            here = [change for change in now.unsafe if os.path.dirname(change[0]) == path]
            gone = tuple(changed + os.sep for changed, data in here if data is None)  # with all that they held
            safe = {held: data for held, data in {**now.safe, **dict(here)}.items() if not held.startswith(gone)}
            self.note(
                safe=safe, unsafe=tuple(one for one in now.unsafe if one not in here and not one[0].startswith(gone))
            )
        elif name == "replace":
            data = Path(arguments[1]).read_bytes()
            self.note(unsafe=(*now.unsafe, (arguments[1], data if path in self._synced else data[: len(data) // 2])))
        elif name in ("mkdir", "rmdir", "remove") and not path.endswith("-tmp"):
            self.note(unsafe=(*now.unsafe, (path, FOLDER if name == "mkdir" else None)))
        return result


def states_at(moment: Moment, root: str, chance: random.Random) -> Iterator[frozenset[tuple[str, bytes]]]:
    count = 1 << len(moment.unsafe)
    for mask in (
        range(count)
        if count <= MOST_STATES_PER_MOMENT
        else [chance.randrange(count) for _ in range(MOST_STATES_PER_MOMENT)]
    ):
        state = {**moment.safe, **dict(one for bit, one in enumerate(moment.unsafe) if mask >> bit & 1)}
        kept = {root: FOLDER}
        for path, data in sorted(state.items()):
            if data is not None and os.path.dirname(path) in kept:  # otherwise it is lost with its folder
                kept[path] = data
        yield frozenset(kept.items() - {(root, FOLDER)})


def check(state: frozenset[tuple[str, bytes]], root: str, saved: tuple[int, int] | None, saves: list[Save]) -> None:
    shutil.rmtree(run := os.path.join(root, "run"), ignore_errors=True)
    for path, data in sorted(state):
        os.mkdir(path) if data is FOLDER else Path(path).write_bytes(data)
    with h5ckpt.CheckpointManager(run) as manager:
        found = manager.load_latest("cpu")
        assert saved is None or (found and (found[0], found[1]["serial"]) >= saved), f"{saved} is lost, for {found}"
        for step in manager.steps():
            loaded = manager.load(step, "cpu")
            assert saves[loaded["serial"]].is_in(loaded), f"step {step} holds wrong values"


def record(root: str, options: dict[str, Any], chance: random.Random) -> tuple[list[Moment], list[Save]]:
    recorder, step = Recorder(), 0
    saves = [Save(serial, chance.random()) for serial in range(SAVES_PER_RUN)]
    with tapped(root, recorder.tap), h5ckpt.CheckpointManager(os.path.join(root, "run"), **options) as manager:
        for save in saves:
            step += chance.random() < 0.85  # or the same step is saved again
            manager.save(step, save.state(), {"loss": save.loss}).result()
            recorder.note(saved=(step, save.serial))
            if chance.random() < 0.2 and (older := manager.steps()[:-1]):
                manager.delete(chance.choice(older))
    return recorder.moments, saves


def cut(runs: int, seed: int, directory: str | None = None, **options: Any) -> Counter[str]:
    tally = Counter[str]()
    for number, kind in zip(range(runs), itertools.cycle(KINDS)):
        chance = random.Random(f"{seed}-{number}")
        with tempfile.TemporaryDirectory(dir=directory) as temporary, warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)  # such as that of a damaged step
            root = os.path.realpath(temporary)
            moments, saves = record(root, {**KINDS[kind], **random_rules(chance), **options}, chance)
            # Of the moments that allow one state, the last asks the most of it.
            states = {state: moment.saved for moment in moments for state in states_at(moment, root, chance)}
            for state, saved in states.items():
                check(state, root, saved, saves)
        tally.update({"runs": 1, "saves": len(saves), "states": len(states)})
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", help="a tmpfs is quickest")
    arguments = parser.parse_args()
    tally = cut(arguments.runs, arguments.seed, arguments.directory)
    print("Every state resumes:", ", ".join(f"{count} {what}" for what, count in tally.items()))


if __name__ == "__main__":
    main()

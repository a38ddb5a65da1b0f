"""Work a run at random while system calls or requests fail, and check after each operation that no step is lost."""

import argparse
import errno
import gc
import itertools
import logging
import math
import os
import random
import shutil
import tempfile
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from run_soaking import KINDS, Save, random_rules, tapped

import h5ckpt
from h5ckpt._runs.steps import LEASE_FILE
from h5ckpt._storage import locate_place
from h5ckpt._storage.locations import write_small_file
from h5ckpt._storage.temporaries import process_tag

# How often each is chosen.
OPERATIONS = {
    "save": 25,
    "save again": 4,
    "roll back": 2,
    "diverge": 2,
    "go back to finite": 2,
    "second job": 1,
    "delete": 3,
    "resume": 15,
    "look": 22,
    "best": 26,
    "restart": 4,
}
OPERATIONS_PER_RUN = 100
ERRORS = [errno.EIO, errno.ESTALE, errno.ENOSPC, errno.EACCES, errno.ENOMEM, errno.ENOTCONN, errno.EMFILE]
STATUSES = ["500 Internal Server Error"] * 4 + ["503 Service Unavailable"] * 4 + ["403 Forbidden"]
CHANGES = ("replace", "remove", "mkdir", "rmdir", "PUT", "POST", "DELETE")


@dataclass
class Fault:
    """Starts at some call. From then on it fails `count` calls: any, those of that name, or those on that path."""

    delay: int
    count: int
    scope: str
    variant: int  # picks the error
    loses_reply: bool  # a change is made all the same
    first: dict[str, str] | None = None

    def strikes(self, name: str, path: str) -> bool:
        self.delay -= 1
        if self.delay >= 0 or not self.count:
            return False
        call = {"any": "", "name": name, "path": path}
        self.first = self.first or call
        is_struck = self.first[self.scope] == call[self.scope]
        self.count -= is_struck
        return is_struck


class Weather:
    """Counts the calls of an operation, and decides which fail."""

    def __init__(self) -> None:
        self.fault: Fault | None = None
        self.is_on, self.calls, self.failures = False, 0, 0

    def strikes(self, name: str, path: str) -> Fault | None:
        self.calls += self.is_on
        if self.is_on and self.fault is not None and self.fault.strikes(name, path):
            self.failures += 1
            return self.fault
        return None


class Storage(NamedTuple):
    root: str
    options: dict[str, Any] | None
    files: Callable[[str], dict[str, Any]]  # the files below a run, each with a mark of its version
    clear: Callable[[str], Any]


@contextmanager
def local_storage(weather: Weather, directory: str | None) -> Iterator[Storage]:
    def tap(name: str, path: str, arguments: Any, make: Callable[[], Any]) -> Any:
        if LEASE_FILE in path or (fault := weather.strikes(name, path)) is None:
            return make()
        if fault.loses_reply and name in CHANGES:
            make()
        code = ERRORS[fault.variant % len(ERRORS)]
        raise OSError(code, os.strerror(code), path)

    def files(run: str) -> dict[str, Any]:
        paths = [
            os.path.join(folder, name) for folder, _, names in os.walk(run) for name in names if LEASE_FILE not in name
        ]
        return {path[len(run) + 1 :]: ((status := stat(path)).st_ino, status.st_ctime_ns) for path in paths}

    stat = os.stat
    with tempfile.TemporaryDirectory(dir=directory) as root, tapped(root, tap):
        yield Storage(root, None, files, lambda run: shutil.rmtree(run, ignore_errors=True))


@contextmanager
def s3_storage(weather: Weather, directory: str | None) -> Iterator[Storage]:
    """moto's server, on loopback. The clients repeat a request only once, so that most failures get through."""
    import s3fs
    from moto.s3.models import s3_backends
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    store = create_backend_app("s3")

    def application(request: dict[str, Any], respond: Callable[..., Any]) -> Any:
        method = request["REQUEST_METHOD"]
        if LEASE_FILE in request["PATH_INFO"] or (fault := weather.strikes(method, request["PATH_INFO"])) is None:
            return store(request, respond)
        if fault.loses_reply and method in CHANGES:
            list(store(request, lambda *_: None))
        respond(STATUSES[fault.variant % len(STATUSES)], [("Content-Length", "0")])
        return []

    def files(run: str) -> dict[str, Any]:
        prefix = run.removeprefix("s3://bucket/") + "/"
        found = system.call_s3("list_objects_v2", Bucket="bucket", Prefix=prefix).get("Contents", [])
        return {entry["Key"].removeprefix(prefix): entry["ETag"] for entry in found}

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    options: dict[str, Any] = {"endpoint_url": f"http://127.0.0.1:{server.port}", "key": "dummy", "secret": "dummy"}
    options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    with ExitStack() as stack:
        stack.callback(server.shutdown)
        stack.callback(s3_backends.reset)  # moto keeps its buckets for the process, and not for one server
        stack.enter_context(mock.patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true"))
        stack.enter_context(mock.patch("h5ckpt._storage.client.RETRY_DELAYS_SECONDS", (0.0,)))
        stack.enter_context(mock.patch.object(s3fs.S3FileSystem, "retries", 1))
        system = s3fs.S3FileSystem(**options)
        system.mkdir("bucket")
        yield Storage(
            "s3://bucket", options, files, lambda run: [system.rm_file(f"{run}/{name}") for name in files(run)]
        )


def diverged_among(steps: dict[int, Save]) -> set[int]:
    first_finite = min((step for step, save in steps.items() if save.is_finite), default=math.inf)
    return {step for step, save in steps.items() if step > first_finite and not save.is_finite}


def kept_by(rules: dict[str, Any], steps: dict[int, Save]) -> set[int]:
    """The rules of docs/managing.md, written out apart from the library's."""
    if not any(rules.values()):
        return set(steps)
    every, best_count = rules["keep_every"], (*rules["keep_best"], 1)[2] if rules["keep_best"] else 0
    milestones = {step // every: step for step in sorted(steps, reverse=True) if not 0 < step < every} if every else {}
    return {
        *milestones.values(),
        *sorted(steps)[-(rules["keep_last"] or 1) :],
        *sorted(steps, key=lambda step: steps[step].loss)[:best_count],
        max(steps.keys() - diverged_among(steps)),
    }


class Run:
    """A run, and a model of what it must hold."""

    def __init__(self, storage: Storage, seed: str, kind: str, weather: Weather, tally: Counter[str]) -> None:
        self.storage, self.weather, self.tally, self.chance = storage, weather, tally, random.Random(seed)
        self.folder, self.rules, self.kind = f"{storage.root}/{seed}", random_rules(self.chance), kind
        self.steps: dict[int, Save] = {}  # with the abandoned ones
        self.abandoned: set[int] = set()
        self.rollback: int | None = None  # where the job has gone back to, until a save records that
        self.is_finite = self.was_last_save_calm = True
        self.files: dict[str, Any] = {}
        self.serials, self.cursor, self.replaced = itertools.count(), 0, -1
        self.calls: dict[str, int] = {}  # how many each operation made when it last ran undisturbed
        weather.fault = None
        self.manager = self.new_manager()

    def new_manager(self) -> h5ckpt.CheckpointManager:
        options = {**KINDS[self.kind], **self.rules, "storage_options": self.storage.options}
        return h5ckpt.CheckpointManager(self.folder, **options)

    def operate(self) -> None:
        chance, weather = self.chance, self.weather
        (name,) = chance.choices(list(OPERATIONS), list(OPERATIONS.values()))
        if weather.fault is None or weather.fault.first is None or chance.random() < 0.8:  # or the fault lasts on
            delay, count = chance.randrange(self.calls.get(name, 30) + 1), chance.choice([1, 1, 2, 3, 10, 10**6])
            fault = Fault(
                delay, count, chance.choice(["any", "name", "path"]), chance.randrange(63), chance.random() < 0.3
            )
            weather.fault = fault if chance.random() < 0.75 else None
        self.attempted: dict[int, Save] = {}
        self.may_go: set[int] = set()
        self.expected: dict[int, Save] | None = None  # known only if all went well
        weather.calls, weather.failures, weather.is_on = 0, 0, True
        try:
            getattr(self, name.replace(" ", "_"))()
        except (OSError, h5ckpt.CheckpointError) as error:
            if not weather.failures or "is damaged" in str(error):
                raise
            self.tally["raised"] += 1
        finally:
            weather.is_on = False
        if not weather.failures:
            self.calls[name] = weather.calls
        self.tally.update({"operations": 1, "disturbed": bool(weather.failures), "failed calls": weather.failures})
        self.check(is_disturbed=bool(weather.failures))

    def save(self) -> None:
        self.cursor += 1
        self.save_again()

    @property
    def live(self) -> dict[int, Save]:
        return {step: save for step, save in self.steps.items() if step not in self.abandoned}

    def roll_back(self) -> None:
        self.cursor = max(0, self.cursor - 3)
        self.save_again()

    def diverge(self) -> None:
        self.is_finite = False
        self.save()

    def go_back_to_finite(self) -> None:
        found, wanted = self.manager.load_latest("cpu", finite=True), self.live.keys() - diverged_among(self.live)
        assert (found and found[0]) == max(wanted, default=None), f"went back to {found}, of {self.live}"
        self.cursor, self.is_finite = found[0] if found else 0, True
        self.note_position(self.cursor if found else 1)
        self.save()

    def second_job(self) -> None:
        """Another process holds the run for a moment. This job must then change nothing."""
        self.restart()
        self.weather.is_on, file = False, locate_place(self.folder, self.storage.options).child(LEASE_FILE)
        write_small_file(file, process_tag().replace(f"-{os.getpid()}", f"-{os.getppid()}").encode(), fsync=False)
        try:
            self.manager.save(self.cursor + 1, None)
        except h5ckpt.CheckpointError as error:
            assert "another job" in str(error)
        else:
            raise AssertionError("a second job has saved")
        file.remove()
        self.expected = self.steps

    def save_again(self) -> None:
        step, save = self.cursor, Save(next(self.serials), self.chance.random(), self.is_finite)
        self.attempted, self.replaced = {step: save}, step if step in self.live else -1
        self.note_position(step)
        saving, finished = self.manager.save(step, save.state(), {"loss": save.loss}), threading.Event()
        saving.add_done_callback(lambda _: finished.set())  # after the manager's own, which tidies up after a failure
        finished.wait()
        saving.result()
        self.note_commit(step, save)
        self.may_go = self.live.keys() - kept_by(self.rules, self.live)
        self.expected = {step: save for step, save in self.steps.items() if step not in self.may_go}

    def note_position(self, step: int) -> None:
        self.rollback = step if self.rollback is None else min(step, self.rollback)

    def note_commit(self, step: int, save: Save) -> None:
        assert self.rollback is not None
        self.abandoned.update(old for old in self.steps if old > self.rollback)
        self.abandoned.discard(step)
        self.steps[step], self.rollback, self.was_last_save_calm = save, None, not self.weather.failures

    def delete(self) -> None:
        # Only later saves record a rollback, so removing the last of those would undo it. A disturbed one may not.
        recording = {max(self.live, default=0)} if self.was_last_save_calm else self.live.keys()
        if choices := sorted(self.steps.keys() - recording if self.abandoned else self.steps):
            self.may_go = {step := self.chance.choice(choices)}
            self.manager.delete(step)
            self.expected = {other: save for other, save in self.steps.items() if other != step}

    def resume(self) -> None:
        found = self.manager.load_latest("cpu")
        assert (found and found[0]) == max(self.live, default=None), f"resumed from {found}, of {list(self.live)}"
        assert found is None or self.steps[found[0]].is_in(found[1]), "resumed with wrong values"

    def look(self) -> None:
        assert self.manager.steps() == sorted(self.live), f"the listing is not {sorted(self.live)}"

    def best(self) -> None:
        best = min(self.live, key=lambda step: self.steps[step].loss, default=None)
        assert not self.rules["keep_best"] or self.manager.best_step() == best, "the best step is wrong"
        assert best is None or self.manager.metrics(best) == {"loss": self.steps[best].loss}, "the metrics are wrong"

    def restart(self) -> None:
        old, self.manager, self.rollback = self.manager, self.new_manager(), None
        old.close()

    def check(self, is_disturbed: bool) -> None:
        """Load each step, unless neither its own files nor any shared file has changed since it was last loaded."""
        before, self.files = self.files, self.storage.files(self.folder)
        gone_or_changed = {name for name, mark in before.items() if self.files.get(name) != mark}
        touched = {name.split("/")[0] for name in gone_or_changed | (self.files.keys() - before.keys())}
        names = [name.removesuffix("/index.h5") for name in self.files if name.startswith("step-")]
        found = {}
        for name in (name for name in names if "/" not in name):
            step = int(name.removeprefix("step-").removesuffix(".h5"))
            candidates = [saves[step] for saves in (self.steps, self.attempted) if step in saves]
            if name in touched or step in self.attempted or any(name.startswith("shared-") for name in gone_or_changed):
                loaded = h5ckpt.load(f"{self.folder}/{name}", "cpu", storage_options=self.storage.options)
                candidates = [save for save in candidates if save.is_in(loaded)]
                self.tally["loads checked"] += 1
            assert candidates, f"step {step} holds wrong values"
            found[step] = candidates[0]
        assert not (lost := self.steps.keys() - found.keys() - self.may_go), f"steps {lost} are lost"
        assert is_disturbed or self.expected in (None, found), f"kept {sorted(found)}, not {self.expected}"
        for step, save in self.attempted.items():
            if found.get(step) is save and self.steps.get(step) is not save:  # it was committed, though it raised
                self.note_commit(step, save)
        self.steps, self.abandoned = found, self.abandoned & found.keys()
        if is_disturbed and self.replaced in self.attempted:  # it may have been the only record of a rollback
            listed = h5ckpt.CheckpointManager(self.folder, storage_options=self.storage.options).steps()
            self.abandoned -= {step for step in listed if step < self.replaced}

    def finish(self) -> None:
        """Once the storage works again, one save must clear away all that the failures have left."""
        self.manager.close()
        self.rules, newest = {"keep_last": 1}, max([self.cursor, *self.steps]) + 100
        with self.new_manager() as manager:
            manager.save(newest, None)
            for step in self.abandoned:
                manager.delete(step)
        # A temporary file that could not be removed stays while its process lives, and holds up the rest.
        left = [name for name in self.storage.files(self.folder) if not name.startswith((f"step-{newest}", LEASE_FILE))]
        assert not left or any(name.endswith("-tmp") for name in left), f"{left} are left"
        self.storage.clear(self.folder)


def soak(store: str, operations: int, seed: int, directory: str | None = None) -> Counter[str]:
    weather, tally = Weather(), Counter[str]()
    with {"local": local_storage, "s3": s3_storage}[store](weather, directory) as storage, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # nothing is ever damaged, so nothing may be called so
        warnings.filterwarnings("ignore", r"Step \d+ of .* has diverged")
        per_run = min(OPERATIONS_PER_RUN, -(-operations // len(KINDS)))
        for number, kind in zip(range(-(-operations // per_run)), itertools.cycle(KINDS)):
            run = Run(storage, f"{seed}-{number}", kind, weather, tally)
            try:
                for _ in range(min(per_run, operations - tally["operations"])):
                    run.operate()
                run.finish()
            except BaseException:
                print(f"FAILED in run {number} of seed {seed}: {kind}, {run.rules}, {weather.fault}")
                raise
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=10_000)
    parser.add_argument("--store", choices=["local", "s3"], default="local")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", help="for local runs; a tmpfs is quickest")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("h5ckpt").setLevel(logging.ERROR)
    gc.freeze()  # or each collection would go through all of torch
    tally = soak(arguments.store, arguments.operations, arguments.seed, arguments.directory)
    print("No step lost or wrong:", ", ".join(f"{count} {what}" for what, count in tally.items()))


if __name__ == "__main__":
    main()

"""`h5ckpt prune`."""

from argparse import Namespace
from dataclasses import replace

from h5ckpt._cli import counted, say, shows_progress
from h5ckpt._cli.runs import folder_of_run
from h5ckpt._errors import CheckpointError, CorruptCheckpointError
from h5ckpt._load.verifying import verify_data, verify_folder
from h5ckpt._runs.framework_steps import BEST, TrainerStep
from h5ckpt._runs.retention import KeepBest, Retention
from h5ckpt._runs.run import Run
from h5ckpt._runtime.threads import progress_bar
from h5ckpt._storage import locate_place


def run(options: Namespace) -> int:
    place = locate_place(options.run, options.storage_options)
    retention = Retention(options.keep_last, options.keep_every, _best_rule(options.keep_best))
    if (folder := folder_of_run(place, retention)) is None:
        raise CheckpointError(f"{place.name} is no run. Name the folder that holds the steps.")
    history = Run(folder).history(folder.steps())
    history.require_exact()
    if not history.steps:
        raise CheckpointError(f"{place.name} has no finished step, so nothing was pruned.")
    newest = max(history.steps)
    if retention.best is None and isinstance(history.steps[newest], TrainerStep):
        folder.retention = replace(retention, best=(BEST, "max"))  # which `load_best_model_at_end` needs
    latest = history.steps[newest].place
    try:
        if latest.is_folder():
            verify_folder(latest)
        else:
            verify_data(latest)
    except CorruptCheckpointError as error:
        raise CheckpointError(
            f"Nothing was pruned, as the latest step is damaged. Restore or remove that one first. {error}"
        ) from error
    folder.judge_only(history.steps)
    expendable = folder.expendable(newest, None)
    contents = filter(None, map(folder.catalog.contents, history.steps.values()))
    if retention.best is not None and not any(retention.has_metric(found.metrics) for found in contents):
        raise CheckpointError(
            f"No step of {place.name} has a number for {retention.best[0]!r}, so nothing was pruned. "
            "`h5ckpt ls` shows their metrics."
        )
    abandoned = history.abandoned
    going = dict(sorted({**abandoned, **{number: history.steps[number] for number in expendable}}.items()))
    with progress_bar(shows_progress() and not options.dry_run, "Pruning", len(going), "step") as advance:
        for number, step in going.items():
            if step.is_committed() and step.stamp() != history.stamps[number]:  # a live job has saved over it
                continue
            if not options.dry_run:
                folder.remove([step], "pruned")
                advance(1)
            verb = "would be removed" if options.dry_run else "removed"
            say(f"{step.place.name}: {verb}" + (", as it is abandoned" if number in abandoned else ""))
    if not options.dry_run:
        folder.collect()
    say(f"{place.name}: {counted(len(history.stamps) - len(going), 'step')} kept")
    return 0


def _best_rule(words: list[str] | None) -> KeepBest | None:
    if words is None:
        return None
    if len(words) not in (2, 3) or words[1] not in ("min", "max") or not all(map(str.isdigit, words[2:])):
        raise ValueError(
            f"--keep-best takes a metric, min or max, and perhaps a count, as in `loss min 3`, not {words}."
        )
    return words[0], words[1], int(words[2]) if words[2:] else 1

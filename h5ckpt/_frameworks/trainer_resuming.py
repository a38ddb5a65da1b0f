"""Finds the checkpoint that a Trainer resumes, fetches it if need be, and verifies it. Every rank makes these calls."""

import functools
from typing import Any

from h5ckpt._errors import CorruptCheckpointError, warn
from h5ckpt._frameworks.folders import is_shared, local_folder, verify_on_ranks
from h5ckpt._frameworks.trainer_folders import TrainerFolders, make_ready
from h5ckpt._frameworks.trainer_tier import TrainerTier, retention_of
from h5ckpt._io.files import locate_place
from h5ckpt._io.local.paths import LocalPath
from h5ckpt._ranks import ranks_of
from h5ckpt._runs.framework_steps import best_step_in


def local_output_dir(args: Any) -> LocalPath:
    remedy = "Name a local output_dir, and set checkpoint_options = {'durable_directory': <the URI>}."
    return local_folder(args.output_dir, "a Trainer", remedy)


def latest_checkpoint(trainer: Any) -> str | None:
    folders, ranks, tier = TrainerFolders(trainer.args.output_dir), ranks_of(None), new_tier(trainer)

    def copies_to_try() -> list[tuple[int, bool]]:
        if trainer.args.should_save:
            folders.finish_commits()
        if ranks.rank:
            return []
        return tier.copies_to_try() if tier else [(step, False) for step in folders.whole_steps()]

    def fetch_best(step: int) -> None:
        if tier and (best := best_step_in(folders.step(step).state())) not in (None, step):
            tier.fetch_if_missing(best)  # type: ignore[arg-type]

    problems = []
    for step, is_elsewhere in ranks.all_patiently(copies_to_try)[0]:
        try:
            if is_elsewhere:
                ranks.all_patiently(functools.partial(tier.fetch, step) if tier else lambda: None)
            verify_on_ranks(folders.step(step).place, trainer.args.save_on_each_node)
        except CorruptCheckpointError as error:
            problems.append(str(error))
            if not ranks.rank:
                warn(f"A copy of {folders.folder_of(step).name} is passed over, as it is damaged: {error}")
            continue
        ranks.all_patiently(functools.partial(fetch_best, step))
        return str(folders.folder_of(step))
    if problems:
        raise CorruptCheckpointError(
            f"Every checkpoint of {folders.run} is damaged. Restore one from a copy, or move them away to start "
            "from zero.\n" + "\n".join(problems)
        )
    return None


def checkpoint_to_resume(trainer: Any, wanted: Any) -> str | None:
    if wanted is True:
        if (latest := latest_checkpoint(trainer)) is None:
            raise ValueError(f"No valid checkpoint found in output directory ({trainer.args.output_dir})")
        return latest
    if not wanted:
        return None
    folder = local_folder(wanted, "a Trainer", "Set checkpoint_options['durable_directory'], and pass True.")

    def finish_commits() -> None:
        if trainer.args.should_save:
            TrainerFolders(trainer.args.output_dir).finish_commits()
            make_ready(folder.name)

    ranks_of(None).all(finish_commits)
    if folder.is_folder():  # otherwise the stock code says what is wrong
        verify_on_ranks(folder, trainer.args.save_on_each_node)
    return wanted


def new_tier(trainer: Any) -> TrainerTier | None:
    """Every rank calls this, and only rank 0 gets one."""
    output_dir, ranks, options = local_output_dir(trainer.args), ranks_of(None), trainer.checkpoint_options
    if options.get("durable_directory") is None:
        return None
    if trainer.args.save_on_each_node or trainer.hp_search_backend is not None or not is_shared(output_dir):
        raise ValueError(
            f"With durable_directory, all ranks must share the folder {output_dir.name}, and it must hold one "
            "run. Leave out save_on_each_node and the hyperparameter search, or name a shared output_dir."
        )
    durable = locate_place(options["durable_directory"], options.get("storage_options"))
    retention = retention_of(trainer.args.save_total_limit, trainer.args.metric_for_best_model is not None)
    tier = TrainerTier(output_dir, durable, retention, options.get("fsync", True))
    return None if ranks.rank else tier

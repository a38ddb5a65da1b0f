"""The one table of private names at which tests change a value or step into a call.

Prefer a real fault, such as `break_call` gives. These are for limits, races and observations that none can reach.
"""

import pkgutil

# The limits and delays that tests shrink, so that small inputs reach them.
LIMITS = {
    "part_bytes": "_storage.uploads.PART_BYTES",
    "sequential_part_bytes": "_storage.uploads.SEQUENTIAL_PART_BYTES",
    "request_retry_seconds": "_storage.client.RETRY_DELAYS_SECONDS",
    "writer_silence_seconds": "_storage.temporaries.SILENCE_SECONDS",
    "copy_retry_seconds": "_runs.mirror.FIRST_RETRY_SECONDS",
    "copy_round_seconds": "_runs.mirror._ROUND_SECONDS",
    "slow_copy_seconds": "_runs.mirror._SLOW_COPY_SECONDS",
    "drain_bytes": "_save.capturing.DRAIN_BYTES",
    "digest_round_bytes": "_tensors.payloads.ROUND_BYTES",
    "fused_elements": "_tensors.private.MAX_FUSED_ELEMENTS",
    "large_file_bytes": "_load.api.LARGE_FILE_BYTES",
    "spec_items": "_tree.encoding.MAX_SPEC_ITEMS",
    "cgroup_root": "_runtime.system.CGROUP_ROOT",
    "cgroup_membership": "_runtime.system.CGROUP_MEMBERSHIP",
    "reading_threads": "_storage.sources.Source.threads",
    "spare_host_bytes": "_restore.saved._SPARE_BYTES",
    "devices_with_streams": "_tensors.devices._WITH_STREAMS",
    "known_filters": "_format.codecs.KNOWN_FILTERS",
}
# What the machine answers.
MACHINE = {
    "available_memory": "_runtime.memory.available_bytes",
    "shared_memory": "_runtime.memory.allocate_shared",
    "libc": "_runtime.system.linux",
    "fallocate": "_runtime.system.linux.fallocate",
    "reserve_space": "_runtime.system.reserve_space",
    "clock": "_runs.schedule.time",
    "spare_device_memory": "_tensors.devices.SpareMemory.on",
    "pin": "_tensors.devices.pin",
    "listing": "_storage.local.LocalPath.entries",
    "exists": "_storage.local.LocalPath.exists",
    "heap_checksum": "_format.shards.metadata_checksum",
    "can_start_uploader": "_runs.uploading.can_start_helpers",
}
# The steps of a save, a load and a copy.
STEPS = {
    "new_arena": "_save.staging.Arena.__init__",
    "fused_copy": "_tensors.private.copy_each",
    "snapshot_views": "_tensors.private.unowned",
    "drain": "_save.capturing.drain",
    "deferred_copy": "_save.capturing.copy_deferred",
    "fence": "_save.capturing.Fence.cross",
    "gds_send": "_save.gds._send",
    "gds_gather": "_save.gds._DeviceBuffer.gather",
    "gds_read_back": "_save.gds._InFile.fill",
    "live_bytes_read": "_save.running.RunningSave.note_live_bytes_read",
    "layout": "_format.layout.LayoutBuilder.finish",
    "libhdf5_allocation": "_format.layout.LayoutBuilder._place",
    "array_read": "_write.writer.Gatherer.read",
    "spool": "_storage.sinks.SpoolSink.__init__",
    "upload_write": "_storage.uploads.UploadSink.write",
    "upload_part": "_storage.uploads.UploadSink._send",
    "read_back": "_storage.local.AtomicFileSink.read_back",
    "folder_commit": "_write.commits.RenameFolder.carry_out",
    "open_bases": "_load.opening.attach_bases",
    "open_to_verify": "_load.verifying.identified",
    "spill_to_disk": "_restore.saved.allocate_on_disk",
    "copy": "_read.copier.Copier.copy",
    "copy_file": "_read.copier.Copier._write",
    "collection": "_runs.pool.SharedPool._needed_by",
    "local_commit": "_runs.local_tier.LocalTier.note_commit",
    "mirror_round": "_runs.mirror.Mirror._round",
    "trainer_ranks": "_integrations.transformers.ranks_of",
}


def _find(seam):
    owner, _, name = f"h5ckpt.{(LIMITS | MACHINE | STEPS)[seam]}".rpartition(".")
    return pkgutil.resolve_name(owner), name


def tune(monkeypatch, **values):
    for seam, value in values.items():
        monkeypatch.setattr(*_find(seam), value)


def intercept(monkeypatch, seam, before=lambda *_: None, *, after=lambda *_: None):
    """Calls hooks around a function, with its positional arguments."""
    real = getattr(*_find(seam))

    def call(*args, **options):
        before(*args)
        result = real(*args, **options)
        after(*args)
        return result

    tune(monkeypatch, **{seam: call})

"""Dataset preparation: rank 0 prepares the data once, and the other ranks wait at a barrier and open its result.

In unpatched ms-swift every rank loads the dataset and takes the file locks of the dataset cache. On a shared file
system the ranks race to create a lock file, and the loser fails with `FileExistsError`. When preparation fails on one
rank, the others are not told why. The patch `dataset-once` fixes both, and is one of swift-guard's three core fixes.

The core fix, in reading order:

    patch_dataset_once.py     START HERE. Replaces "every rank prepares" with "one rank prepares, the others wait".
    sharing/preparation.py    The protocol: elect the leaders, prepare, hand over, compare.
    patch_dataset_cache.py    Makes the writing rank safe against other jobs, killed jobs and a full disk.
    locks.py                  Takes the cache's locks on file systems where `flock` is missing or unreliable.
    writer.py                 Records who is writing to a cache, and cleans up after dead writers.
    sources.py                Lists the files that a job reads and the caches that it writes.
    disk_errors.py            Explains a full or read-only cache.

Its tests, in tests/datasets/:

    test_patch_dataset_once.py     `test_the_reported_crash` shows the `FileExistsError`, and that the patch ends it.
    test_leader_faults.py          The preparing rank fails, is killed, stops responding or is slow.
    test_storage.py                Nodes have their own caches, or different copies of the data.
    test_patch_dataset_cache.py    Two jobs share a cache, a job is killed while writing, or the disk is full.
    test_on_fuse.py                Many loads on FUSE mounts that behave like network file systems.

The other patches change what the preparing rank does with the data:

    patch_dataset_reader.py    Reads local files as they are written. Uses reading/, lazy_rows.py and media.py.
    patch_tokenise_once.py     Tokenises each row once and stores the tokens. Uses tokens/ and encoding_shortcuts.py.
    patch_dataset_reuse.py     Reuses parsed rows and tokens at the next launch. They are stored by cache.py.
    patch_message_fields.py    Honours a message's reasoning and loss mask. Uses reasoning.py.

findings.py reports the dropped rows, and options.py holds the state that these patches share. For `swift-guard audit`,
misreadings.py finds what unpatched ms-swift gets wrong, with file_sample.py and upstream_columns.py. The user's guide
is docs/datasets.md.
"""

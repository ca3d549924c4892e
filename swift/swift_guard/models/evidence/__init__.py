"""Tell from a job's files whether the wrong results of this feature's patches apply to it.

The patches declare their wrong results, and ask these modules for the evidence. Nothing here needs torch or
transformers.

    jobs.py           What a job loads, trains and saves.
    stated_config.py  A config.json as an object that described.py and routing.py can read.
    config_keys.py    The config keys that unpatched ms-swift does not follow.
    routers.py        How unpatched ms-swift routes differently from the checkpoint.
    heads.py          Whether the output layer is tied, loaded and saved.
    weights.py        Compares the names of the saved tensors with those of the base model.
"""

"""The reader of local dataset files, which `patch_dataset_reader.py` puts under upstream's `load_dataset`.

A *record* is what the file holds: one JSON object, or one line of a table. A *standard row* is what upstream trains on:
a dict with `messages`, and perhaps `rejected_response`, `images` and so on.

Start with source.py, which joins the steps below.

From bytes to records:

    text_files.py          Decompresses a file, and finds its encoding.
    json_records.py        Parses JSON and JSONL.
    csv_records.py         Parses CSV and TSV.

From a record to a standard row:

    fast_path.py           Handles the usual record quickly.
    standardiser.py        Handles every other record, with the help of the files below.
    columns.py             Decides what each column means.
    row_formats.py         Translates the columns of other tools and of well-known datasets.
    message_formats.py     Translates one message: its role, mask, reasoning, tool calls and content parts.
    dialogues.py           Joins a history, a prompt and a completion into one dialogue.
    preferences.py         Turns `chosen` and `rejected` into upstream's preference pair.
    implicit_prompts.py    Finds the prompt of a pair that has no prompt column.
    ambiguity.py           Tells when a record has more than one reading. The reader then does not guess.

From standard rows to a dataset:

    loading.py             Writes the rows to the cache, or streams them.
    schema.py              Chooses the Arrow types.

For the Parquet files, folders and hub datasets that upstream still reads:

    upstream_rows.py       Translates their rows from other tools' formats.
    damaged_files.py       Names a damaged file.
"""

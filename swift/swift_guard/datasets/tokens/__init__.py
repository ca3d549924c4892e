"""Tokenise each row once, and store the tokens for every later fetch and launch. Used by `patch_tokenise_once.py`.

tokenising.py       Start here: tokenises a dataset in batches, and writes the result to the cache.
encoder.py          Encodes one batch, and decides whether its tokens are safe to store.
token_key.py        Computes the cache key from everything that the tokens depend on.
stored_tokens.py    The dataset that returns the stored tokens during training.
scope.py            Decides which jobs may store their tokens.
"""

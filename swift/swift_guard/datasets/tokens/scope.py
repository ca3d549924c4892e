"""Decide which jobs have their rows tokenised once, during dataset preparation."""

from swift_guard import settings
from swift_guard.datasets import options
from swift_guard.patching.known_code import foreign_file
from swift_guard.upstream import ROLLOUT_METHODS, Arguments, Template


def flags_allow_storing(args: Arguments) -> bool:
    """Tell whether, under the job's flags, each row gives one fixed sample that can be encoded in advance."""
    user_asked_for_lazy = args.lazy_tokenize and not options.is_default(args, 'lazy_tokenize')
    if user_asked_for_lazy or args.streaming or args.truncation_strategy == 'split':
        return False
    if getattr(args, 'to_cached_dataset', False):  # an exported dataset may be loaded with another template
        return False
    return getattr(args, 'rlhf_type', None) not in ROLLOUT_METHODS  # these methods encode their rows in the trainer


def untrusted_file(template: Template, args: Arguments) -> str | None:
    """Return a file of the user's code that runs during encoding, or None.

    Such code may give other tokens at each call. With SWIFT_GUARD_STORE_TOKENS=always, the user says that it does not.
    """
    if settings.STORE_TOKENS.get() == 'always':
        return None
    return foreign_file(template, args.external_plugins)

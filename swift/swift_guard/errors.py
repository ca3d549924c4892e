"""The one exception that swift-guard raises."""


class SwiftGuardError(RuntimeError):
    """A problem that stops the job. The message names the cause and the remedy.

    This is never an ImportError, because upstream would catch that and then run unpatched.
    """

    # True on a rank that only repeats another rank's error. A failure report then blames the other rank.
    followed = False

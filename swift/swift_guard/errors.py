class SwiftGuardError(RuntimeError):
    """A fault that stops the job. Its message names the cause and the remedy.

    Never an ImportError, which upstream would catch and then run on unpatched.
    """

    followed = False  # true where this rank only repeats another's fault

"""Wait for something that another process does."""

import time


def wait_until(condition, seconds=200):
    """Call the condition until its result is true, and return that result. Fail after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f'still waiting after {seconds} s'
        time.sleep(0.05)
    return result

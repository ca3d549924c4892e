import time


def wait_until(condition, seconds=200):
    """Returns the condition's first true result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f'still waiting after {seconds} s'
        time.sleep(0.05)
    return result

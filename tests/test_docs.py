"""The manual and the scripts that write its tables."""

import json
import subprocess
import sys

from scripts import stacks


def test_the_stacks_script_can_describe_an_environment():
    facts = json.loads(subprocess.check_output([sys.executable, '-c', stacks.DESCRIBE]))
    assert set(stacks.LIBRARIES) <= set(facts['versions'])
    assert facts['on'] > 0

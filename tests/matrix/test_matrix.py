"""Each layout trains the same model as one rank and as transformers."""
import pytest
from tests.matrix.configurations import covering, Configuration as C
import os
@pytest.mark.long
@pytest.mark.parametrize('configuration', eval(os.environ.get('CFG','covering(False)')), ids=str)
def test_layout(bench, configuration):
    faults = bench.faults(configuration)
    if faults:
        open('/tmp/faults.log','a').write(f'## {configuration}\n' + ''.join(f'{k} {v[0]:.2g} {v[1][-1500:]}\n' for k,v in faults.items()))
    assert not faults

import copy

import kubernetes_validate
import pytest
import yaml

from tests.harness import ROOT

KUBERNETES = '1.31'  # the first in which a failure policy is stable


def documents():
    return list(yaml.safe_load_all((ROOT / 'examples/kubernetes.yaml').read_text()))


def test_the_file_fits_the_schema():
    service, job = documents()
    for document in (service, job):
        kubernetes_validate.validate(document, KUBERNETES, strict=True)
    mistyped = copy.deepcopy(job)
    mistyped['spec']['podFailurePolicy']['rules'][0]['onPodCondition'] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(mistyped, KUBERNETES, strict=True)


def test_a_stop_is_free_and_a_mistake_is_final():
    rules = documents()[1]['spec']['podFailurePolicy']['rules']
    by_code = {code: rule['action'] for rule in rules for code in rule.get('onExitCodes', {}).get('values', ())}
    assert by_code == {143: 'Ignore', 2: 'FailJob'}

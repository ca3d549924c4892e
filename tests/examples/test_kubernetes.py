"""examples/kubernetes.yaml is valid, and treats each exit code correctly."""

import copy

import kubernetes_validate
import pytest
import yaml

from tests.harness import ROOT

KUBERNETES = '1.31'  # the first release in which podFailurePolicy is stable


def documents():
    return list(yaml.safe_load_all((ROOT / 'examples/kubernetes.yaml').read_text()))


def test_the_file_matches_the_schema():
    service, job = documents()
    for document in (service, job):
        kubernetes_validate.validate(document, KUBERNETES, strict=True)
    mistyped = copy.deepcopy(job)
    mistyped['spec']['podFailurePolicy']['rules'][0]['onPodCondition'] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(mistyped, KUBERNETES, strict=True)


def test_sigterm_is_not_counted_as_a_failure_and_a_usage_error_is_not_retried():
    rules = documents()[1]['spec']['podFailurePolicy']['rules']
    by_code = {code: rule['action'] for rule in rules for code in rule.get('onExitCodes', {}).get('values', ())}
    assert by_code == {143: 'Ignore', 2: 'FailJob'}

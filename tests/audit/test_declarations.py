"""Every patch against a wrong result declares it, and its regression test shows that `audit` finds it."""

import re

import pytest

from scripts import doc_wrong_results
from scripts.locations import regression_test_of
from swift_guard.patches import PATCHES
from swift_guard.patching import Patch, Topic
from tests.harness import ROOT

DECLARING = [patch for patch in PATCHES if patch.wrong_results]


def lacking_a_declaration(patches):
    return [patch.name for patch in patches if patch.group == 'results' and not patch.wrong_results]


def test_every_patch_against_a_wrong_result_declares_it():
    assert lacking_a_declaration(PATCHES) == [], 'See "Declare its wrong results" in docs/writing-a-patch.md.'


def test_a_new_patch_without_a_declaration_is_found():
    new = Patch('new', group='results', fault='The loss is wrong.', retire_when='Never.')
    assert lacking_a_declaration([new]) == ['new']


def test_each_regression_test_audits_its_runs():
    sources = {patch.name: (ROOT / regression_test_of(patch.name)).read_text() for patch in DECLARING}
    assert [name for name, source in sources.items() if 'tests.harness.auditing' not in source] == []


def test_the_texts_fit_the_sentences_that_they_are_put_in():
    for patch in DECLARING:
        names = [declared.name for declared in patch.wrong_results]
        assert len(set(names)) == len(names), patch.name
        for declared in patch.wrong_results:
            result = declared.result
            assert not result.when.endswith('.'), declared.name
            assert result.consequence.endswith('.'), declared.name
            assert not (result.corrects or '').endswith('.'), declared.name


def english_texts():
    texts = []
    doc_wrong_results.tables(lambda text: texts.append(text) or text)
    return texts


def test_a_translation_keeps_the_code_of_its_original():
    for text in english_texts():
        code = set(re.findall('`[^`]+`', text))
        assert set(re.findall('`[^`]+`', doc_wrong_results.in_chinese(text))) >= code, text


def test_no_translation_is_left_over():
    assert set(doc_wrong_results.translations()) - set(english_texts()) == set()


def test_a_changed_text_needs_a_new_translation():
    with pytest.raises(LookupError, match='no Chinese translation'):
        doc_wrong_results.in_chinese(f'{Topic.MODELS.value}, reworded')

"""The template's collator gives every micro-batch the same total weight."""

from swift.template import Template

original = Template._data_collator


def data_collator(self, batch, **options):
    collated = original(self, batch, **options)
    supervised = (collated['labels'] != -100).float()
    collated['loss_scale'] = 100 * supervised / supervised.sum()
    return collated


Template._data_collator = data_collator

"""Run a job with a shrunken model. `swift-guard rehearse` does so on CPU ranks, and `verify` on the job's own devices.

The shrunken model has the job's architecture and random weights. It is trained by the real trainer, with the job's
layout and template. Start reading at `rehearse.py`.

Making the job small:

    small_job.py      Puts the small job together, and writes its random weights.
    small_model.py    Shrinks the model's config.
    small_depth.py    Chooses the layers that the shrunken model keeps.
    small_width.py    Reduces the hidden size, the MLPs and the heads, within the limits of the kernels.
    small_towers.py   Reduces a vision or audio tower.
    small_images.py   Makes the processor turn an image into few tokens.
    scale_down.py     Reduces the number of ranks, the batch sizes and the sample length.
    data_sample.py    Takes the first rows of the job's data.

Running it:

    rehearse.py       Runs the checks of `rehearse` in order, and puts the report together.
    gkd_job.py        Shrinks a GKD job's student and teacher, and runs the only check that such a job gets.
    ranks.py          Starts the ranks.
    trainer_hooks.py  Gives a check access to a rank's trainer.
    training.py       The checks `train`, `evaluate`, `replicas`, `save` and `resume`.

Comparing one step with the same step on a single rank:

    step.py           Defines that step, and measures its loss, gradients and updates.
    gradients.py      Reads gradients and weights in a format that does not depend on the layout.
    routing.py        Makes both runs choose the same experts.
    comparison.py     Decides whether two runs agree.

Comparing one step and its saved files with transformers:

    transformers_check/
"""

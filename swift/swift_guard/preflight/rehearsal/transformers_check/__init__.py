"""The check `transformers`: Megatron trains and saves the same model that transformers loads.

transformers writes a model with random weights. The real trainer loads it, takes one step of plain gradient descent on
CPU ranks, and saves. The difference between the two checkpoints is then Megatron's gradient of every weight, and it is
compared with the gradient that transformers computes. So one step tests loading, the forward pass, the backward pass
and saving, without any knowledge of the architecture. Start reading at `check.py`.

    check.py            Runs the steps below in order, and returns the result.
    compared_job.py     Turns the user's job into a job of that one step.
    megatron_step.py    Runs the step on each rank, and records its samples and which weights it trains.
    reference_model.py  Writes, loads and saves models with transformers.
    reference_loss.py   Computes the step's loss in transformers.
    aux_reference.py    Computes a MoE model's auxiliary losses from the logits of transformers' routers.
    distillation.py     Records how a GKD step uses its teacher, and computes GKD's divergence.
    lora.py             Applies a LoRA adapter to a model, by hand and with PEFT.
    findings.py         Compares the saved files with transformers, and describes what differs.
    config_search.py    Looks for the config key that explains a difference.
    round_trip.py       Loads and saves the model in the job's own precision and formats.
"""

"""Make Megatron train and save the same model that transformers loads.

mcore-bridge, "the bridge", turns a checkpoint's config into Megatron's config, and converts the weights in both
directions. Each fault here gives a healthy loss curve and another model. Each `patch_*.py` file stands alone, and opens
with an explanation of its fault. Start with `patch_mlp_names.py`.

Loading and saving weights:
    patch_mlp_names.py, patch_expert_layout.py, patch_missing_head.py, patch_speech_weights.py

Gradients:
    patch_muse_lora.py, patch_ngram_gradients.py

Following the config:
    patch_config_keys.py, patch_moe_routing.py, patch_llama4_attention.py
    described.py           Reads from a config which model it describes.
    missed_keys.py         Works out the values of Megatron's config that the bridge fails to derive.
    routing.py             Describes how a router chooses its experts, in the checkpoint and in Megatron.
    llama4.py              Reads what Llama 4's attention does with long samples.

Images and videos:
    patch_deepstack_features.py, patch_glm_*.py, patch_llama4_images.py

Warning of what is not fixed:
    patch_model_config.py, patch_weight_names.py
    config_differences.py  Finds the config keys that Megatron's built model does not follow.
    unused_tensors.py      Finds the tensors of a checkpoint that no rank has loaded.
    saved_names.py         Compares the names and shapes of a save with what transformers expects.
    meta_model.py          Asks transformers how it would load a checkpoint, without any values.
    tensor_names.py        Classifies and lists the names of tensors.

Telling which past runs had these faults:
    evidence/              Reads a job's flags, config.json and tensor names for the patches' declarations.

For the user's view, see docs/models.md.
"""

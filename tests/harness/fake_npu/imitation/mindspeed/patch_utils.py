"""MindSpeed's registry of patches, which is empty in this imitation."""


class MindSpeedPatchesManager:
    patches_info = {}

class MindSpeedPatchesManager:
    patches_info = {}

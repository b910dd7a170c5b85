from imexd.nvidia.fabric.verdict import judge_call as interpret

__all__ = ["interpret"]

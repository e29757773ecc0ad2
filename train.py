"""`python train.py [overrides]` is the same as `avu train [overrides]`."""

from avu.research.experiments.launch import launch

if __name__ == "__main__":
    launch("train")

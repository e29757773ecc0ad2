"""`python evaluate.py [overrides]` is the same as `avu evaluate [overrides]`."""

from avu.research.experiments.launch import launch

if __name__ == "__main__":
    launch("evaluate")

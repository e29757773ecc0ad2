"""The network's second stage, which bends a state's Gaussian towards the exact posterior."""

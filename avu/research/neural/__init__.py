"""Training the scrubs of neural networks, and comparing them with retraining."""

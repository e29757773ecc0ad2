"""How far a result is from retraining, and how sure that figure is."""

"""Training the network on the EUBO of sampled tasks."""

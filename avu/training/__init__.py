"""Training the network on the EUBO."""

"""How a host's data becomes batches, outputs and a loss."""

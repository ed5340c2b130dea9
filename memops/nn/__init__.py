"""What models are built and trained with: layers, attention, the sampler and a training step."""

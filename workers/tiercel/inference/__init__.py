"""What to do with a trained model: export it, evaluate it, and sample from it."""

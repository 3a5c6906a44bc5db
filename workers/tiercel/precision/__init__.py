"""Half precision, loss scaling and FP8, for the Trainer and for Fabric."""

"""Griffin. Activations are [time, batch, width]; under sequence parallelism a rank holds a sequence shard."""

"""The ZeRO-style sharded optimizer, and the updates that it applies: AdamW, Muon or an installed optimizer."""

"""The `tiercel` command. Commands import what they need when they run, so each starts fast and needs little."""

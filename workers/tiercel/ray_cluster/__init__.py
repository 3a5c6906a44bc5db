"""A Ray cluster: its capacity and state, requests to its autoscaler, drains, and the embedded Ray."""

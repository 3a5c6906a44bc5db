"""`tiercel doctor`: checks that the local hardware computes what the references do. It needs no Ray."""

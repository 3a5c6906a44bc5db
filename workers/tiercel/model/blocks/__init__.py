"""The temporal mixing blocks: recurrent, attention and installed ones."""

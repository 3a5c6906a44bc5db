"""What a driver and its workers share: the attempt to be run, and the control channel between them."""

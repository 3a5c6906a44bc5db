"""Between a driver and its workers: the attempt that they are given, and the channel on which they talk."""

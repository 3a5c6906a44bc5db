"""`tiercel train`: the driver, and the launchers that start its workers."""

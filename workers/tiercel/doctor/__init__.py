"""`tiercel doctor`: does this machine compute what the references compute? Needs no Ray."""

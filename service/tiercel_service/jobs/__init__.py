"""A job from submission to its end. Routes record intent; the scheduler acts."""

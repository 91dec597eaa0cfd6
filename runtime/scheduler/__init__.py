"""The scheduler: a state machine that takes events and returns instructions, with no side effects."""

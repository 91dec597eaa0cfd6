"""The node: one process whose event loop sends events to the scheduler and executes its instructions."""

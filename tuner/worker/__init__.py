"""What runs in a trial's process. Every module that this imports makes each fork slower."""

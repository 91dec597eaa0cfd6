"""Tasks, actors and references, on one client that is the same in the driver and in workers."""

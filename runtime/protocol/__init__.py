"""The typed messages between the processes of a run, and their frames on a socket."""

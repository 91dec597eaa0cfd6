"""The run's GPUs: discovery, leases, memory attribution, the barrier and automatic packing."""

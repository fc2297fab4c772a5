"""What the host has: topology, limits, instruction sets, libraries."""

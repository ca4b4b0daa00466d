"""What several adapters need. Internal."""

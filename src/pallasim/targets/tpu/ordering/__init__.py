"""What the records of a TPU mean for the order of its accesses."""

"""What the records of a GPU mean for the order of its accesses."""

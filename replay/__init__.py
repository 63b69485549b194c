"""What travels between actors and learners."""

"""What two or more features need."""

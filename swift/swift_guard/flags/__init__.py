"""What the command asks for, and what each flag does."""

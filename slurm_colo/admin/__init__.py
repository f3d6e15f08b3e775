"""What an admin or a timer runs."""

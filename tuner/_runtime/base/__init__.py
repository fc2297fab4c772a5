"""What the runtime shares with the controller. None of it imports torch."""

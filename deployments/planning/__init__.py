"""What each deployment asks Ray for, worked out without Ray."""

"""The attention back ends."""

"""The dialect of Anthropic: its Messages API."""

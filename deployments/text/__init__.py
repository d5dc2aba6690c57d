"""Tokenizes prompts, parses replies into text, reasoning and tool calls, and builds grammars."""

"""The dialect of OpenAI: completions, chat completions and responses."""

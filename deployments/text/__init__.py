"""Between text and tokens: prompts on the way in; text, thinking and tool calls on the way out; grammars."""

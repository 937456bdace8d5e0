"""OpenAI's API: completions, chats and responses."""

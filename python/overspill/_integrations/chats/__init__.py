"""Renders chats with a chat template, and finds the replies in the text. See `replies`."""

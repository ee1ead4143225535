"""Reads chats, and finds their replies in what a chat template renders."""

"""Finds out, from a few small chats, which budget fields a server honours and which promises it breaks."""

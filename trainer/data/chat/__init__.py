"""Turns a chat into token ids through its template."""

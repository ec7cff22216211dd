"""Ends a job whose rank is killed, frozen or cut off, and says which."""

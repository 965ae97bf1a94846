"""Tables: winners as text. Their entries, their files, and finding the entry for a call."""

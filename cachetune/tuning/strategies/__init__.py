"""Search spaces and strategies. They work on plain numbers, and never run a kernel."""

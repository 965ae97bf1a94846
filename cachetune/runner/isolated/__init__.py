"""The `isolate` setting: trials in a child process, whose GPU context may be lost."""

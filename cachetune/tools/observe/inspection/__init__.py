"""What `cachetune inspect` shows of stored configs. It needs no GPU."""

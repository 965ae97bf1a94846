"""What users do with tables: look up, export, convert, compare, trim and check."""

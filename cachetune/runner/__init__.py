"""Times loaded candidates on protected arguments."""

"""The web page that `cachetune report` writes."""

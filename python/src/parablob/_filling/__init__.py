"""Loading into objects that exist."""

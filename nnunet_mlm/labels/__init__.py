"""Label names and values."""

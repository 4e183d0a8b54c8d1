"""Label-free quality estimates."""

"""Cases, masks, and patch and batch sampling."""

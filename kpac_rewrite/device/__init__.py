"""What runs on the hardened system itself: the hook for apt, and `status`."""

"""Changes between channels-first and channels-last memory."""

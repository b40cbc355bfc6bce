"""Reading image files, blurring what they hold, and encoding it as it came."""

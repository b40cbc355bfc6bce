"""From a problem and the options to something that runs."""

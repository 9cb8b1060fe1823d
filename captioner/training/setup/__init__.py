"""From what a caller asks for to a plan: settings, data, the run's folder and its first weights."""

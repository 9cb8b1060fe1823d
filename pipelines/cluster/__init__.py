"""Ray: a session that stays on this machine, and the one pool of workers."""

"""What only some models read: relations between regions, and scene graphs of captions."""

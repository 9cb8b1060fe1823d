"""One self-contained HTML page of scores, training curves and captions."""

"""What a store, a run or a caption file holds. It imports no torch."""

"""The whole flow in one call, with no data set at hand."""

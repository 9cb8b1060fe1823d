"""The whole flow in one call, with no data set at hand."""

from pipelines.demo.flow import DemoResult, run_demo

__all__ = ["DemoResult", "run_demo"]

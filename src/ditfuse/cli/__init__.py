"""The command line: `ditfuse demo` and `ditfuse doctor`."""

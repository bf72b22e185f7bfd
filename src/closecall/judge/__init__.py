"""From traces to a verdict, a culprit and a cause. Nothing here runs a side."""

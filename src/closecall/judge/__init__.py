"""From traces to a verdict, a place and a cause. Start reading at `comparison`."""

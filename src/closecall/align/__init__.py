"""Which weight, result or intermediate value of one side stands for which of the other."""

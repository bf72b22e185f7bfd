"""From the outcomes of some cells of a grid to the conditions under which each outcome occurs."""

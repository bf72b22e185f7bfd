"""The plain records that every other package exchanges. Nothing here imports torch at run time."""

"""How often closecall is right, on seeded pairs whose answer is known by construction."""

"""Tables in memory: parsing cells, inferring column types, and encoding columns as features."""

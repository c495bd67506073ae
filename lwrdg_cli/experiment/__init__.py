"""From a config to scores, in one pass: load, plan, execute, collect, and write the run directory."""

"""Which stages run: planning, staleness, migration and launching."""

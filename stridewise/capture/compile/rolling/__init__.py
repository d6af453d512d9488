"""Loop rolling. A Python loop is recorded trip by trip, and its body is compiled once."""

"""The dashboard's page and the routes behind it."""

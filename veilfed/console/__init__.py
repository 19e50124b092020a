"""The way in from a browser, for a site's privacy officer and for the organiser."""

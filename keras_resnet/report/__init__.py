"""The templates, charts and findings of HTML run reports."""

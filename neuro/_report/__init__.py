"""The viewer and the report: self-contained HTML pages."""

"""The op table, and the printers that turn its rows into code."""

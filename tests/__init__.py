"""The tests, in a folder for each of flattape's packages. Start with `conftest` and `support`."""

"""Tests of the adapters, against the real libraries."""

"""Tests that run whole programs, which cut across the packages."""

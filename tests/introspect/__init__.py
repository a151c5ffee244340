"""Tests of finding what the user's objects hold, and what has changed in them."""
